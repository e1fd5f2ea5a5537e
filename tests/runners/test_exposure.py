"""What a job must not give away: its server, its secrets, and the user's own folders."""

import json
import os
import random
import re
import time
from itertools import pairwise
from pathlib import Path

import pytest

from builder.runners.interface import Job
from builder.runners.local import LocalRunner
from tests.e2e.scenario import readme_run_command
from tests.helpers.reports import smoke_report
from tests.helpers.repos import read_files, write_files
from tests.helpers.scripted_server import scripted
from tests.helpers.tools import eventually

BENCH = ("bench", "--workload=single-stream", "--requests=1", "--input-tokens=5", "--output-tokens=5", "--out=out")
HUB_TOKEN = "hf_" + "Ab3" * 11
OWNER = 4321


def test_the_readmes_command_and_the_builds_serve_on_loopback_and_cannot_write_to_the_model_cache(toy, stand_in_engine):
    advised = re.search(r"next: (docker run .*) localhost/", toy.run("build", "--load").out)[1]
    assert readme_run_command().startswith(advised)
    assert re.findall(r" -p (\S+)", advised) == ["127.0.0.1:30000:30000"]
    assert " -v " not in advised and re.search(r'huggingface/hub,readonly"', advised)


def test_a_server_has_a_key_and_no_report_holds_that_or_any_other_secret(scripted_toy, amd_gpu, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "of-no-known-form")
    before = (
        "print(' '.join(sys.argv)); open('key', 'w').write(sys.argv[sys.argv.index('--api-key') + 1]); "
        "print('RuntimeError: logged in with', os.environ['HF_TOKEN'])"
    )
    scripted_toy.set(profiles={"one": {"env": {"BEFORE": before}}})
    scripted_toy.build()
    result = scripted_toy.run("smoke", "--out", "out")
    files = read_files("out")
    key = files.pop("key")
    assert len(key) > 40 and b"api_key='(hidden)'" in files["no-speculation.log"]
    kept = [*files.values(), *read_files("cache").values(), (result.out + result.err).encode()]
    assert b"logged in with (hidden)" in files["smoke.json"]
    assert not [data for data in kept if key in data or b"of-no-known-form" in data]


def test_a_server_with_several_tokenizer_workers_gets_no_key_since_sglang_refuses_one(scripted_toy, amd_gpu):
    scripted_toy.set(profiles={"one": {"args": ["--tokenizer-worker-num", "2"]}})
    scripted_toy.build()
    scripted_toy.run(*BENCH)
    assert "api_key=None" in Path("out/one.log").read_text()


def test_the_copy_of_a_users_log_holds_no_secret(toy):
    write_files(".", {"server.log": f"ServerArgs(api_key='hunter2')\nsglang --api-key hunter2\nusing {HUB_TOKEN}\n"})
    with scripted(depth=5) as url:
        toy.run("smoke", "--url", url, "--log", "server.log", "--out", "out", code=3)
    assert Path("out/server.log").read_text().count("(hidden)") == 3


def test_a_report_that_holds_a_secret_is_attached_without_it(toy, registry):
    report = smoke_report(toy.build().digest)
    stored = json.loads(Path(report[1]).read_text())
    stored["checks"][0]["detail"] = "ServerArgs(api_key='hunter2')"
    stored["settings"]["note"] = HUB_TOKEN
    Path(report[1]).write_text(json.dumps(stored))
    toy.run("publish", f"{registry.host}/image:1", *report)
    toy.run("verify", f"{registry.host}/image:1")
    sent = b"".join(read_files(registry.folder / "data").values())
    assert b"api_key='(hidden)'" in sent and b"hunter2" not in sent and HUB_TOKEN.encode() not in sent


@pytest.mark.parametrize("seed", range(3))
def test_a_secret_is_hidden_however_its_line_arrives(context, tmp_path, seed):
    from builder.runners.redacted_log import WithRedactedLog

    text = f"token=16, token=[1, 2], M=8\r50%\rkey: {HUB_TOKEN}\nlast {HUB_TOKEN}"
    cuts = [0, *sorted(random.Random(seed).sample(range(len(text)), 5)), len(text)]
    script = 'for piece; do printf %s "$piece"; sleep 0.05; done'
    pieces = [text[start:end] for start, end in pairwise(cuts)]
    job = Job(["sh", "-c", script, "sh", *pieces], tmp_path, tmp_path / "log")
    with WithRedactedLog(LocalRunner(), context.cache).start(job) as running:
        while running.exit_code() is None:
            assert "Ab3" not in job.log.read_text()
        assert job.log.read_bytes().decode() == text.replace(HUB_TOKEN, "(hidden)")


def test_what_a_container_downloads_belongs_to_the_owner_of_the_model_cache(scripted_toy, amd_gpu, tmp_path):
    write_files(tmp_path, {"models/hub/roots": ""})
    if os.getuid() == 0:
        for folder in ("models", "models/hub"):
            os.chown(tmp_path / folder, OWNER, OWNER)
    before = "os.makedirs('/dayzero-hub/new/blobs', 0o700); open('/dayzero-hub/new/blobs/weights', 'w').close()"
    scripted_toy.set(profiles={"one": {"env": {"BEFORE": before}}})
    scripted_toy.build()
    earlier = (tmp_path / "models/hub/roots").stat()
    eventually(lambda: time.time() > earlier.st_ctime + 2)
    scripted_toy.run(*BENCH)
    written = list((tmp_path / "models/hub/new").rglob("*"))
    assert len(written) == 2 and {path.stat().st_uid for path in written} == {(tmp_path / "models").stat().st_uid}
    assert (tmp_path / "models/hub/roots").stat().st_uid == earlier.st_uid
