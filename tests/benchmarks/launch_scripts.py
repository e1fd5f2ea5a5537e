"""InferenceX's single-node sglang scripts for AMD: what is imported, against what the real bash hands to a recording stub.

The scripts run only in a container with no network. It needs their repository, in reach or in DAYZERO_MIRROR.
"""

import re
import shutil
from pathlib import Path

from builder.new.published_command import profiles_from_command
from builder.recipe.sources.remotes import fetch_commit
from builder.support.context import Context
from builder.support.errors import BadInput
from tests.benchmarks.measuring import show
from tests.helpers.docker_engine import sandbox
from tests.helpers.images import make_layout, tar_of_folder
from tests.helpers.repos import write_files
from tests.helpers.tools import sh

SOURCE = ("https://github.com/SemiAnalysisAI/InferenceX", "843c6254ff69b567f772f6a5fd97675af3d04431")
PROGRAMS = "bash env dirname mkdir seq awk grep tee sort head cat setsid sleep ls timeout mv"
# The model's name and the like, which no flag of a profile depends on.
COMMON = "MODEL=org/model RESULT_DIR=/tmp/r RESULT_FILENAME=r DURATION=1 RANDOM_RANGE_RATIO=1 TOTAL_CPU_DRAM_GB=900"
SETTINGS = (
    "TP=8 EP_SIZE=1 CONC=4 DP_ATTENTION=false ISL=1024 OSL=1024 MAX_MODEL_LEN=2304 KV_OFFLOADING=none",
    "TP=4 EP_SIZE=4 CONC=200 DP_ATTENTION=true ISL=8192 OSL=1024 MAX_MODEL_LEN=9472 KV_OFFLOADING=none",
    "TP=2 EP_SIZE=2 CONC=48 DP_ATTENTION=false ISL=8192 OSL=1024 MAX_MODEL_LEN=9472 KV_OFFLOADING=dram KV_OFFLOAD_BACKEND=hicache",
)
RECORDER = r"""#!/usr/bin/bash
[[ "$1 $2" == "-m sglang.launch_server" || $1 == serve ]] || exit 0
{ env -0; printf '%s\0' ARGUMENTS "$@"; } > /tmp/part && mv /tmp/part /tmp/launch
"""
# After the library: these would install a load generator, or wait for the server.
WITHOUT_THE_HARNESS = """
resolve_trace_source() { :; }; install_agentic_deps() { :; }; stop_background_process_tree() { :; }
wait_for_server_ready() { wait; exit 0; }
"""
ALIASES = {
    **dict.fromkeys(("--tp", "--tensor-parallel-size"), "--tp-size"),
    **dict.fromkeys(("--dp", "--data-parallel-size"), "--dp-size"),
    **dict.fromkeys(("--ep", "--expert-parallel-size"), "--ep-size"),
    "--speculative-algo": "--speculative-algorithm",
}


def _image(folder, benchmarks):
    programs = {name: shutil.which(name) for name in PROGRAMS.split()}
    libraries = set(re.findall(r"(/\S+) \(0x", sh("ldd", *programs.values())))
    write_files(folder, {f"usr/bin/{name}": Path(path).read_bytes() for name, path in programs.items()})
    write_files(folder, {path[1:]: Path(path).read_bytes() for path in libraries})
    write_files(folder, {f"usr/bin/{name}": RECORDER for name in ("python3", "sglang", "hf")})
    write_files(folder, {"usr/bin/rocm-smi": "#!/usr/bin/bash\necho 'GPU Memory Allocated (VRAM%): 0'\n"})
    for file in folder.rglob("*"):
        file.chmod(0o755)
    inside = folder / benchmarks.relative_to("/")  # the same path, since a script names files beside it
    shutil.copytree(benchmarks, inside, copy_function=shutil.copyfile)
    library = (benchmarks / "benchmark_lib.sh").read_text()
    write_files(
        folder, {inside / "benchmark_lib.sh": library + WITHOUT_THE_HARNESS, "tmp/.keep": "", "workspace/.keep": ""}
    )
    return tar_of_folder(folder)


def _flags(words):
    flags = {}
    values = []
    for word in words:
        if word.startswith("--"):
            name, *values = word.split("=", 1)
            flags[ALIASES.get(name, name)] = values
        else:
            values.append(word)
    ours = ("--model-path", "--served-model-name", "--tokenizer-path", "--host", "--port")
    return {name: each for name, each in flags.items() if name not in ours and (name[4:], each) != ("-size", ["1"])}


def _verdict(script, settings, run_in_bash):
    given = dict(pair.split("=") for pair in settings.split())
    recorded = run_in_bash(f"{COMMON} {settings}").split("\0")[:-1]
    try:
        (profile,) = profiles_from_command(script, notes := [], given)
    except BadInput as error:
        if not recorded:
            return "bash launches nothing either"
        return f"refused at {error.details[0]}" if error.details else f"WRONG: {error.message}"
    if not recorded:
        return "WRONG: bash launches nothing"
    place = recorded.index("ARGUMENTS")
    if (real := _flags(recorded[place + 1 :])) != (ours := _flags(profile.server_args("m"))):
        return f"WRONG: {real} against {ours}"
    env = dict(pair.split("=", 1) for pair in recorded[:place])
    ambient = {*given, *re.findall(r"(\w+)=", COMMON), "PATH", "PWD", "SHLVL", "HOME", "HOSTNAME", "_"}
    left_out = {word for note in notes if "left out" in note for word in re.findall(r"\w+", note)}
    expected = {name: value for name, value in env.items() if name not in ambient | left_out}
    return "equal" if expected == profile.env else f"WRONG: {expected} against {profile.env}"


def run(folder):
    benchmarks = fetch_commit(*SOURCE, Context.from_environment(), only=["benchmarks/"]) / "benchmarks"
    candidates = sorted(benchmarks.glob("single_node/*/*_mi3*.sh"))
    scripts = [file for file in candidates if re.search(r"sglang\.launch_server|sglang serve", file.read_text())]
    verdicts = {}
    with sandbox(folder / "cache") as docker:
        settings = {"Env": ["PATH=/usr/bin"], "Labels": docker.labels}
        image = docker.load(make_layout(folder / "image", [_image(folder / "root", benchmarks)], settings=settings))
        for script in scripts:

            def run_in_bash(variables, script=script):
                line = f"{variables} timeout 20 bash {script} >/dev/null 2>&1; cat /tmp/launch 2>/dev/null; true"
                return docker.run(image, "bash", "-c", line)

            verdicts[script] = [_verdict(script, each, run_in_bash) for each in SETTINGS]
            show(script.name, "; ".join(dict.fromkeys(verdicts[script])))
    imported = sum("equal" in each for each in verdicts.values())
    wrong = sum(verdict.startswith("WRONG") for each in verdicts.values() for verdict in each)
    show(f"of {len(scripts)} scripts, those that import as bash runs them", imported, "20", imported >= 20)
    show(f"wrong, of {len(scripts) * len(SETTINGS)} tries", wrong, "0", not wrong)
