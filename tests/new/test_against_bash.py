"""Scripts of our own, read by dayzero and run by the real bash."""

import random
import shutil
import subprocess

import pytest

from builder.new.launches import launches_in

pytestmark = [pytest.mark.quick, pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")]
RECORDER = "sglang() { shift; printf '%s\\0' \"$@\"; }\n"
SCRIPTS = [
    'A=(--tp 4  # per GPU (see above)\n "--a b" c\\ d); A+=(e); sglang serve "${A[@]}" ${A[@]} "${A[*]}" ${#A[@]} ${A[2]}',
    'E=(); sglang serve "${E[@]}" ${E[@]+"${E[@]}"} "" x"${E[@]}"y ${N:-} "${N:-a b}" ${N:-a b} ${N:-"a b"} ${X:+--x $X}',
    "P=/a/b/c.tar.gz; sglang serve ${P##*/} ${P%.*} ${P%%.*} ${P#/a} ${P/a/o} ${P//a/o} ${P:3:3} ${P^^} ${#P} $(basename $P)",
    ': ${N:=5}; S=\'a  b\'; S+=" c"; sglang serve $N $S "$S" "x $X y" "$X $X" \'$X\' "\\$X \\" \\n" \\$X --c=${X}\\\nd',
    'case $X in 1|2) R=low;; [3-5]) R=mid;& 9) R+=more;; *) R=high;; esac; case "a*" in "a?") R=no;; a\\*) R+=yes;; esac; sglang serve $R',
    'if [ $X -gt 3 -a "$X" != 9 ]; then R=1; elif true; then R=2; else R=3; fi; [ -z "$N" ] && R+=a || R+=b; sglang serve $R',
    '[[ $X == [0-9] && ! ( $X -eq 2+1 || -n ${N+x} ) ]] && R=1; [[ ab12 =~ ^[a-z]+[0-9]+$ ]] && R+=2; [[ ab == "a*" ]] || R+=3; sglang serve $R',
    'f() { local X=$1; shift; R="$X $# $*"; (( X > 1 )) && return 1; R=never; }; f 7 a b || sglang serve "$R" $X',
    "for i in 1 2 3 4; do [ $i = 2 ] && continue; [ $i = 4 ] && break; R+=$i; done; for ((j=0; j<3; j++)); do R+=$j; done; sglang serve $R",
    'set -- -a 1 -b; while [ $# -gt 0 ]; do case $1 in -a) A=$2; shift 2;; *) B=$1; shift;; esac; done; sglang serve "$A" "$B"',
    "(X=9); X=8 true; f() { echo $(($1 * 2)); echo hidden >&2; }; n=0; until ((n >= 3)); do ((n++)); done; sglang serve $X $(f $X) $n",
    'C="sglang serve --a \'b c\'"; eval "$C" --d $X 2>/dev/null --e',
    'V=X; unset X; X=${X-gone}; sglang serve ${!V} --j=\'{"a": 1}\' "--k={\\"b\\": $V}" >&1 last',
]


def both(tmp_path, script):
    (file := tmp_path / "launch.sh").write_text(f"{script}\n")
    real = subprocess.run(
        [shutil.which("bash"), "-c", RECORDER + script], env={"X": "4"}, capture_output=True, text=True
    )
    (launch,), _ = launches_in(file, {"X": "4"})
    assert not launch.depends_on and not [word.unknown for word in launch.arguments if word.unknown]
    return [word.text for word in launch.arguments if not word.vanishes], real.stdout.split("\0")[:-1]


@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_the_launch_gets_the_words_that_bash_gives_it(tmp_path, script):
    ours, real = both(tmp_path, script)
    assert ours == real


def a_sum(rng, depth):
    if not depth:
        return rng.choice(["X", "$X", "${X}", "7", "010", "0x1f", "1024"])
    a, b, c = (a_sum(rng, rng.randrange(depth)) for _ in range(3))
    sign = rng.choice(["+", "-", "*", "<", ">=", "==", "!=", "&&", "||", "&", "|", "^"])
    return rng.choice(
        [f"{a} {sign} {b}"] * 3 + [f"({a})", f"- ({a})", f"!{a}", f"({a} ? {b} : {c})", f"{a} / 3", f"{a} % 5"]
    )


@pytest.mark.parametrize("seed", range(10))
def test_sums_come_out_as_in_bash(tmp_path, seed):
    rng = random.Random(seed)
    ours, real = both(tmp_path, "sglang serve " + " ".join(f"$(( {a_sum(rng, 4)} ))" for _ in range(30)))
    assert ours == real
