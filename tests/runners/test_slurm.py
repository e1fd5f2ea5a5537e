import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import requests

from builder.runners.server import launch
from builder.runners.slurm import cpus_for_each_gpu, whole_node
from tests.helpers import tables
from tests.helpers.bisecting import NO_FAULT, NOTE, bisect, grow, tried
from tests.helpers.cli import COMMAND
from tests.helpers.gpus import write_gpus
from tests.helpers.models import hub_snapshot
from tests.helpers.repos import write_files
from tests.helpers.scripted_image import python_in_image, scripted_base
from tests.helpers.slurm import ENROOT, SRUN_WITH_PYXIS, real_slurm
from tests.helpers.tools import PROJECT, eventually, tool, write_program
from tests.helpers.toy import AITER, base_layer

ON_SLURM = ("--no-image", "--stock", "--runner", "slurm", "--workers", "2")


@pytest.fixture(scope="module")
def cluster():
    with real_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster, tmp_path, monkeypatch):
    write_program(tmp_path / "image/python3", python_in_image(sys.executable, PROJECT))
    env = {"CONTAINER_CALLS": tmp_path / "calls", "IN_IMAGE": tmp_path / "image", "REAL_SRUN": cluster.bin / "srun"}
    env |= {"PATH": f"{tmp_path}/bin:{cluster.bin}:{os.environ['PATH']}"}
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    yield cluster
    assert cluster.jobs() == [], "a job was left behind"


def test_a_bisection_runs_two_jobs_at_a_time(toy, slurm):
    commits = grow(toy.sglang, 9, culprit=5)
    # Each job waits for its partner, so one at a time would never end.
    paired = 'echo "$SLURM_JOB_ID" >> jobs; while [ $(($(wc -l < jobs) % 2)) = 1 ]; do sleep 0.1; done; '
    report = bisect(toy, commits[0], commits[9], *ON_SLURM, "--run", paired + NOTE + NO_FAULT, "--trial-timeout", "60")
    assert report["first_bad"] == commits[5] and sorted(tried()) == [0, 3, 4, 5, 6, 9]
    assert len(set(Path("jobs").read_text().split())) == 6


@pytest.mark.parametrize(
    ("loss", "state"),
    [
        ("scancel $SLURM_JOB_ID", "CANCELLED"),
        ("sbatch --partition=urgent --exclusive --output=/dev/null --wrap=true", "PREEMPTED"),
    ],
)
def test_a_lost_job_is_run_again_and_is_no_verdict(toy, slurm, loss, state):
    commits = grow(toy.sglang, 2, culprit=2)
    once = f"if {NO_FAULT} && mkdir lost; then {loss}; sleep 600; fi; "
    result = toy.run("bisect", "--good", commits[0], "--bad", commits[2], *ON_SLURM, "--run", once + NO_FAULT, "--json")
    assert result.json["first_bad"] == commits[2] and len(result.json["trials"]) == 3
    assert f"was lost: {state}; trying again" in result.err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_cancelling_cancels_the_jobs_running_and_queued(toy, slurm, how):
    commits = grow(toy.sglang, 2, culprit=2)
    arguments = [
        "--good",
        commits[0],
        "--bad",
        commits[2],
        *ON_SLURM,
        "--slurm-option=--exclusive",
        "--run",
        "sleep 600",
    ]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    running = subprocess.Popen([*COMMAND, "bisect", *arguments, "--workspace", toy.root], stderr=subprocess.DEVNULL)
    eventually(lambda: len(slurm.jobs("RUNNING")) == len(slurm.jobs("PENDING")) == 1)
    running.send_signal(how)
    running.wait()
    if how == signal.SIGKILL:
        eventually(lambda: not slurm.jobs())


def test_a_job_that_slurm_refuses_is_explained(toy, slurm):
    commits = grow(toy.sglang, 1, culprit=1)
    error = bisect(toy, *commits, *ON_SLURM, "--slurm-option=-p none", "--run", "true", code=2)["error"]
    assert "invalid partition" in " ".join(error["details"]).lower()


@pytest.fixture
def pyxis(slurm, tmp_path):
    write_program(tmp_path / "bin/srun", SRUN_WITH_PYXIS)
    write_program(tmp_path / "bin/enroot", ENROOT)


def test_smoke_serves_side_by_side_through_pyxis_and_outlives_a_lost_server(toy, slurm, pyxis, registry, monkeypatch):
    toy.build()
    assert "--push" in toy.run("smoke", "--runner", "slurm", code=2).err
    digest = toy.build("--push", f"{registry.host}/image:1").digest

    def cancel_one_of_two():
        slurm("scancel", eventually(lambda: len(jobs := slurm.jobs("RUNNING")) == 2 and jobs)[0])

    threading.Thread(target=cancel_one_of_two, daemon=True).start()
    monkeypatch.setenv("BEFORE", "print('kernels in', os.environ['TRITON_CACHE_DIR'])")
    sharing = ["--workers", "2", "--slurm-option=--cpus-per-task=1"]
    result = toy.run("smoke", "--depth", "4", "--runner", "slurm", *sharing, "--out", "out", "--json")
    assert (result.json["verdict"], result.json["image_digest"]) == ("pass", digest) and "was lost" in result.err
    assert "gres:gpu:4" in slurm("scontrol", "show", "job").replace("gres/gpu", "gres:gpu")
    imported, *entered = Path("calls").read_text().splitlines()
    assert imported.endswith(f" docker://{registry.host}#image:{digest}")
    assert set(entered) == {f"srun --container-image={toy.folder}/cache/images/{digest[7:]}.sqsh"}
    stores = {store for log in Path("out").glob("*.log") for store in re.findall("kernels in (.*)", log.read_text())}
    made = list(toy.folder.glob("cache/kernels/*"))
    assert len(made) == 2, "servers that run at once have a store each, and the third takes one over"
    assert stores and {Path(store).parent for store in stores} <= set(made)


def test_an_import_that_fails_is_no_verdict_and_is_not_kept(toy, slurm, pyxis, registry, monkeypatch):
    toy.build("--push", f"{registry.host}/image:1")
    monkeypatch.setenv("NO_SUCH_IMAGE", "1")
    (check,) = toy.run("smoke", "--quick", "--runner", "slurm", "--json", code=3).json["checks"]
    assert "enroot could not import" in check["detail"] and "404" in check["detail"]
    assert not list(toy.folder.glob("cache/images/*.sqsh"))


def test_a_server_gets_the_whole_node_once_its_gpus_are_free(toy, slurm, amd_gpu, monkeypatch):
    monkeypatch.setenv("PATH", f"{toy.folder}/image:{os.environ['PATH']}")
    monkeypatch.setenv("BEFORE", "print('given', os.environ['SLURM_CPUS_ON_NODE'])")
    monkeypatch.setenv("DAYZERO_GPU_WAIT", "1")
    bench = ["bench", "--workload=single-stream", "--requests=1", "--runner=slurm", "--slurm-container=none"]
    write_gpus(toy.folder, [80])
    assert "renderD128 is 80% full" in toy.run(*bench, code=3).err
    write_gpus(toy.folder, [4])
    toy.run(*bench, "--out", "out")
    assert "given 2\n" in Path("out/fast.log").read_text()
    newest = slurm("scontrol", "-o", "show", "job").splitlines()[-1]
    assert "OverSubscribe=NO" in newest and "MinMemoryNode=0 " in newest


@pytest.mark.parametrize(
    ("options", "added"),
    [
        (["--partition=a", "--mem-bind=local"], ["--exclusive", "--mem=0"]),
        (["--mem", "1T"], ["--exclusive"]),
        (["--mem-per-gpu=200G"], ["--exclusive"]),
        (["-c", "64"], []),
        (["--cpus-per-gpu=16"], []),
        (["--oversubscribe"], []),
    ],
)
def test_the_users_own_share_of_a_node_stands(options, added):
    assert whole_node(options) == added


@pytest.mark.parametrize(
    ("nodes", "cpus"),
    [
        ("256 gpu:8\n16 (null)\n", 32),
        ("256 gpu:mi355x:8(S:0-1)\n128 gpu:mi300x:4(S:0),gpu:mi300x:4(S:1),nic:2\n", 16),
        ("2 gpu:16\n", 1),
        ("16 (null)\n", None),
    ],
)
def test_a_tuner_gets_its_gpus_share_of_the_cpus(nodes, cpus):
    assert cpus_for_each_gpu(nodes) == cpus


WRITES_AS_AITER_DOES = """
for variable in ("FLYDSL_RUNTIME_CACHE_DIR", "AITER_JIT_DIR"):
    print(variable, "holds", sorted(os.listdir(os.environ[variable])))
    open(os.environ[variable] + "/compiled", "w").close()
print("/tmp holds", os.listdir("/tmp"))
os.mkdir("/tmp/aiter_configs")
print("weights:", open(sys.argv[sys.argv.index("--model-path") + 1] + "/model.safetensors").read())
"""


def test_under_apptainer_caches_can_be_written_and_tmp_is_the_jobs_own(toy, slurm, python_rootfs, monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("without root, Apptainer needs user namespaces that many machines forbid")
    real = Path(tool("apptainer")).resolve()  # its helpers are beside it
    write_program(toy.folder / "bin/apptainer", f'#!/bin/sh\nPATH="$PATH:{real.parent}" exec {real} "$@"\n')
    monkeypatch.setenv("APPTAINER_CACHEDIR", str(toy.folder / "apptainer"))
    monkeypatch.setenv("APPTAINER_NO_PRIVS", "1")  # as for a user of a cluster
    monkeypatch.setenv("BEFORE", WRITES_AS_AITER_DOES)
    aiter = {**AITER, "jit/module_ahead.so": "", "jit/flydsl_cache/ahead/0.pkl": ""}
    base = scripted_base(toy.folder / "scripted", python_rootfs, {}, base_layer(aiter=aiter))
    toy.set(base={"image": base}, profiles={"plain": {}})
    toy.build("--out", "layout")
    options = ["--runner", "slurm", "--model-path", hub_snapshot(toy.folder / "hub"), "--out", "out"]
    assert toy.run("smoke", *options, "--json").json["verdict"] == "pass"
    first = Path("out/no-speculation.log").read_text()
    assert "DIR holds ['ahead']" in first and "DIR holds ['module_ahead.so']" in first and "weights: real" in first
    toy.run("bench", "--workload=single-stream", "--requests=1", *options)
    second = Path("out/plain.log").read_text()
    assert "DIR holds ['ahead', 'compiled']" in second and "aiter_configs" not in second


def test_a_container_that_cannot_start_is_not_a_failed_gate(toy, slurm):
    write_program(toy.folder / "bin/apptainer", "#!/bin/sh\necho FATAL: no space left; exit 255\n")
    toy.build("--out", "layout")
    (check,) = toy.run("smoke", "--quick", "--runner", "slurm", "--json", code=3).json["checks"]
    assert "could not start its container" in check["detail"] and "FATAL" in check["detail"]


TUNER = f"""
import csv, os, time
wanted = [row["token"] for row in csv.DictReader(open("untuned.csv"))]
with open("tuned.csv", "w") as table:
    print({tables.table().splitlines()[0]!r}, file=table, flush=True)
    for token in wanted:
        print({tables.row(token=77777)!r}.replace("77777", token), file=table, flush=True)
        open(os.environ["TIMED"], "a").write(f"{{os.environ['SLURM_JOB_ID']}}:{{token}} ")
        if token == "8":
            os.system("scancel $SLURM_JOB_ID")
            time.sleep(600)
"""


def test_tune_shares_out_its_shapes_and_a_lost_job_loses_no_row(toy, slurm, monkeypatch):
    files = {"aiter/__init__.py": "", "csrc/ck_gemm_moe_2stages_codegen/gemm_moe_tune.py": TUNER}
    write_files(toy.folder / "installed", files)
    monkeypatch.setenv("PYTHONPATH", str(toy.folder / "installed"))
    monkeypatch.setenv("TIMED", str(toy.folder / "timed"))
    report = toy.run("moe", "tune", "--runner", "slurm", "--slurm-container", "none", "--workers", "2", "--json").json
    jobs, tokens = zip(*(word.split(":") for word in Path("timed").read_text().split()), strict=True)
    assert (report["rows"], report["missing"], len(tokens), len(set(jobs))) == (14, [], 14, 3)


def test_a_server_answers_nobody_without_its_key_and_one_that_can_have_none_is_refused(
    toy, slurm, amd_gpu, monkeypatch
):
    monkeypatch.setenv("PATH", f"{toy.folder}/image:{os.environ['PATH']}")
    statuses, wait = [], launch.wait_until_ready

    def ask_as_a_stranger(server, *rest):
        wait(server, *rest)
        statuses.append(requests.get(f"{server.url}/server_info").status_code)

    monkeypatch.setattr(launch, "wait_until_ready", ask_as_a_stranger)
    bench = ["bench", "--workload=single-stream", "--requests=1", "--runner=slurm", "--slurm-container=none"]
    toy.run(*bench)
    assert statuses == [401]
    toy.set(profiles={"one": {"args": ["--tokenizer-worker-num=2"]}})
    assert "open to the cluster" in toy.run(*bench, code=2).err
