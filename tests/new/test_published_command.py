import random
import shlex

import pytest

from builder.new.launches import MAX_SIZE
from builder.new.published_command import profiles_from_command
from builder.runners.server.profile import Profile, Speculation
from builder.support.errors import BadInput
from tests.new.test_against_bash import SCRIPTS

pytestmark = pytest.mark.quick

SCRIPT = """#!/bin/bash
export SGLANG_USE_AITER=1 HIP_VISIBLE_DEVICES=0,1 HF_TOKEN=hf_abcdefghijklmnopqrstuvwxyz01234567
TP=${TP:-4}
SPECULATION=(
  --speculative-algorithm EAGLE  # the model's own layer
  --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
)
python3 -m sglang.launch_server \\
  --model-path $MODEL --port=$PORT \\
  --tensor-parallel-size=$TP \\
  "${SPECULATION[@]}" \\
  --model-loader-extra-config '{"enable_multithread_load": true}' > server.log 2>&1 &
"""
PROFILE = Profile(
    "published",
    4,
    speculation=Speculation(3, 1, 4),
    args=("--model-loader-extra-config", '{"enable_multithread_load": true}'),
    env={"SGLANG_USE_AITER": "1"},
)


@pytest.fixture
def read(tmp_path):
    def profiles(content, notes=None, **given):
        file = tmp_path / "launch.sh"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return profiles_from_command(file, [] if notes is None else notes, given)

    return profiles


@pytest.mark.parametrize(
    "content",
    [
        SCRIPT,
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.encode("utf-16"),
        SCRIPT.replace("\n", "  \n\n"),
        f"# How to serve\n\nIt's quick:\n\n```bash\n{SCRIPT}```\n",
        SCRIPT.replace("python3 -m sglang.launch_server", "sglang serve"),
    ],
    ids=["clean", "windows", "utf-16", "blank-rows", "markdown", "serve"],
)
def test_a_script_as_people_save_it(read, content):
    assert read(content) == [PROFILE]


def test_a_docker_line_gives_its_variables_and_no_secret(read):
    notes = []
    line = "docker run -e AITER_ONLINE_TUNE=0 image sglang serve --model m --tp 8 --dp 2 --api-key sesame"
    assert read(line, notes) == [Profile("published", 8, 2, env={"AITER_ONLINE_TUNE": "0"})]
    assert "--api-key" in notes[0] and "sesame" not in notes[0]


def test_each_launch_is_a_profile(read):
    profiles = read("sglang serve --tp 8\nsglang serve --tp 4\n")
    assert [(profile.name, profile.tp) for profile in profiles] == [("published", 8), ("published-2", 4)]


def test_any_quoted_words_come_through(read):
    chance = random.Random(14)
    for _ in range(200):
        values = ["a" + "".join(chance.choices("ab {}'\":,=#é", k=chance.randrange(9))) for _ in range(3)]
        words = tuple(word for place, value in enumerate(values) for word in (f"--flag-{place}", value))
        assert read(f"sglang serve {shlex.join(words)}")[0].args == words


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("vllm serve model", "no launch command"),
        ("sglang serve --tp $GPUS", "needs a value for GPUS"),
        ("sglang serve --chat-template $(touch ran)", "launch.sh:1: the output of a command"),
        ("sglang serve --tp eight", "'eight'"),
        ("sglang serve --chat-template 'open", "cannot be read"),
        ("A=xxxxxxxx\n" + 'A="$A$A$A$A"\n' * 40 + "sglang serve", "over"),
        ("f() { f; }; f", "deep"),
        ("i=0; while true; do i=$((i + 1)); done; sglang serve", "steps"),
        ("source lib.sh\nsglang serve", "lib.sh, which is not there"),
        ('eval "$(cat flags)"\nsglang serve', "launch.sh:1"),
        ("if [ -e /dev/kfd ]; then\n export SGLANG_A=1\nfi\nsglang serve", "launch.sh:1: a test"),
        ("if probe; then sglang serve; fi", "the status of a command"),
        ("docker run $(cat options) image sglang serve", "the output of a command"),
        ("#!/bin/bash\nsglang serve \\\n  # --old 1 \\\n  --tp 2", "backslash"),
        ("exit 0\nsglang serve", "launch.sh:1: with these variables, it ends here"),
        ("#" * (MAX_SIZE + 1), "limit"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_read_is_named(read, content, words):
    with pytest.raises(BadInput) as raised:
        read(content)
    assert "launch.sh" in raised.value.message and words in f"{raised.value.message} {raised.value.details}"


GUARDED = """
source "$(dirname "$0")/lib.sh"
require MODEL TP WIDE RESULTS
[ "$WIDE" = true ] && MORE=(--dp "$TP" --enable-dp-attention)
firmware=$(rocm-smi --showfw)
if [[ $firmware -lt 177 ]]; then export HSA_NO_SCRATCH_RECLAIM=1; fi
export HARNESS_TIMEOUT=5
metrics_agent --port $((PORT + 1)) &
sglang serve --model-path $MODEL --port $((PORT + 2)) --tp $TP --max-running-requests $((2 * CONC)) "${MORE[@]}" &
python3 -m sglang_router.launch_router --port $PORT > $RESULTS/log
"""
LIBRARY = 'require() { for name in "$@"; do if [[ -z "${!name:-}" ]]; then exit 1; fi; done; }\r\n'


def test_one_message_asks_for_all_that_the_launch_depends_on_and_notes_say_what_is_left_out(read, tmp_path):
    (tmp_path / "lib.sh").write_bytes(LIBRARY.encode("utf-8-sig"))
    with pytest.raises(BadInput, match="needs a value for CONC, TP, WIDE, and") as raised:
        read(GUARDED)
    assert list(raised.value.details) == ["launch.sh:5: the output of a command, in $firmware"]
    assert "--set firmware=" in raised.value.hint
    (profile,) = read(GUARDED, notes := [], TP="8", CONC="4", WIDE="true", firmware="200")
    assert profile == Profile("published", 8, 8, args=("--max-running-requests", "8", "--enable-dp-attention"))
    assert all(words in " ".join(notes) for words in ("HARNESS_TIMEOUT", "starts metrics_agent", "starts a router"))


@pytest.mark.parametrize(
    "page",
    [
        "```console\n$ sglang serve\n  --tp 2\n  --x 1\n```\n\n```python\nprint('it's')\n```\n",
        "docker run --rm image bash -c 'sglang serve --tp 2 --x 1'",
        "if true; then exec sglang serve --tp 2 --x 1; fi; exec sglang serve --tp 4",
        "while true; do sglang serve --tp 2 --x 1; sleep 1; done",
        "export SGLANG_NOT_HANDED_ON=1\ndocker exec box python -m sglang.launch_server --tp 2 --x 1",
        "source ~/venv/bin/activate\necho sglang serve --tp 4\nsglang serve org/model --tp 2 --x 1 | tee log",
    ],
)
def test_other_ways_to_write_one_launch(read, page):
    assert read(page) == [Profile("published", 2, args=("--x", "1"))]


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_script_is_read_or_refused_and_never_crashes(read, seed):
    rng = random.Random(seed)
    outcomes = set()
    for _ in range(60):
        text = rng.choice([SCRIPT, GUARDED.replace("source", "echo"), *SCRIPTS])
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(text))
            text = text[:place] + rng.choice(["", *"\"'`$(){}[];&|<>#\\\n é"]) + text[place + rng.randint(0, 3) :]
        try:
            outcomes.add(type(read(text, X="4")))
        except BadInput:
            outcomes.add(BadInput)
    assert outcomes == {list, BadInput}
