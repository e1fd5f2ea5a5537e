"""No secret enters a layer, whichever way it comes."""

import json
import random
import shutil
import string

import pytest

from tests.helpers import releases
from tests.helpers.images import SGLANG_AT
from tests.helpers.python_base import flattened, stage, write_wheel
from tests.helpers.repos import write_files
from tests.helpers.servers import serving
from tests.helpers.toy import MODEL, PATCHED_MODEL

# Put together here, so that no scanner takes this file for a leak.
FILLER = "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=88))
HUB_TOKEN = f"hf_{FILLER[:34]}"
FILES = {
    "prod.env": "DB_URL=elsewhere\n",
    ".env.local": "",
    ".aws/credentials": f"[default]\naws_secret_access_key = {FILLER[:40]}\n",
    ".docker/config.json": json.dumps({"auths": {"registry.example": {"auth": FILLER[:24]}}}),
    "renamed.json": json.dumps({"auths": {"registry.example": {"auth": FILLER[:24]}}}, indent=2),
    "pip.conf": "[global]\nindex-url = https://me:opensesame@index.example/simple\n",
    "settings.ini": "[db]\r\npassword = opensesame\r\n",
    "run.sh": f"export WANDB_API_KEY={FILLER[:40].lower()}\n",
    "client.py": 'connect(password="hunter2")\n',
    "key.pem": f"-----BEGIN RSA PRIVATE {'KEY'}-----\n{FILLER[:64]}\n",
    "stripe.txt": f"sk_live_{FILLER[:24]}",
    "azure.txt": f"Endpoint=x;AccountKey={FILLER}",
    "from-powershell.txt": f"token: {HUB_TOKEN}".encode("utf-16"),
    "large.txt": "a line\n" * 300_000 + HUB_TOKEN,
    "data.bin": b"\0\1" + HUB_TOKEN.encode() + b"\0",
}
INNOCENT = {
    ".env.example": "HF_TOKEN=<your token>\n",
    "login.sh": 'password=$1\ncurl "https://me:${TOKEN}@index.example" -H "Authorization: Bearer $TOKEN"\n',
    "vocab.json": json.dumps({"password": 2871234, "eos_token": "<|end2|>", "unk_token": "reserved_token_17"}),
    "keys.py": f'HEADER = "-----BEGIN PRIVATE {"KEY"}-----"\napi_key = "EMPTY"\ncache_key = "fp8bf16"\n',
    "commit.txt": "7d604afe5fa7efba63c0dce323b95d9daf2db112",
}


def assert_refused(toy, *options, naming):
    result = toy.run("build", "--json", *options, code=2)
    assert "holds a secret" in result.err and naming in result.err
    assert all(secret not in result.out + result.err for secret in (FILLER[:24], "opensesame", "hunter2"))
    assert not (toy.folder / "cache/images").exists()


@pytest.mark.parametrize("name", FILES)
def test_a_file_with_a_secret_is_refused_until_it_is_named(toy, name):
    write_files(toy.root / "manifests/files", {name: FILES[name]})
    toy.set(files=[{"from": "files", "to": "/opt/team"}])
    assert_refused(toy, naming=name)
    toy.set(accept={"findings": [{"kind": "secret", "match": f"files/{name}", "reason": "made up for tests"}]})
    assert f"opt/team/{name}" in flattened(toy.build())


def test_files_that_only_speak_of_secrets_go_in(toy):
    write_files(toy.root / "manifests/files", INNOCENT)
    toy.set(files=[{"from": "files", "to": "/opt/team"}])
    toy.build()


def test_an_entry_allows_one_file_and_never_all(toy):
    write_files(toy.root / "manifests/files", {"prod.env": "", "preprod.env": ""})
    entry = {"kind": "secret", "reason": "it is empty"}
    toy.set(files=[{"from": "files", "to": "/opt/team"}], accept={"findings": [{**entry, "match": "prod.env"}]})
    assert_refused(toy, naming="preprod.env")
    toy.set(accept={"findings": [entry]})
    assert "with no file" in toy.run("build", code=2).err


@pytest.mark.parametrize(
    ("files", "message", "named"),
    [
        ({MODEL: f"{PATCHED_MODEL}token = '{HUB_TOKEN}'\n"}, "Change", "0001-fix.patch"),
        ({MODEL: PATCHED_MODEL}, f"Tried with {HUB_TOKEN}", "0001-fix.patch"),
        ({"python/sglang/blob.bin": b"\0" + HUB_TOKEN.encode()}, "Change", "sglang/blob.bin"),
        ({"python/sglang/.env": "A=1\n"}, "Change", "sglang/.env"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--layer-only"]])
def test_a_secret_in_a_patch(toy, files, message, named, options):
    toy.sglang.patch(toy.patches / "0001-fix.patch", files, message)
    assert_refused(toy, *options, naming=named)


def test_a_secret_in_a_gpu_check(toy):
    write_files(
        toy.root, {"patches/checks/mine.py": f"TOKEN = '{HUB_TOKEN}'\ndef check(request):\n    return 'pass', ''\n"}
    )
    assert_refused(toy, naming="checks/mine")


@pytest.mark.parametrize("way", ["folder", "fork", "source build"])
def test_a_secret_in_a_source(toy, way, stand_in_engine):
    commit = toy.sglang.commit({"python/sglang/srt/hub.py": f"TOKEN = '{HUB_TOKEN}'\n"})
    fork = {"git": str(toy.sglang.path), "commit": commit, "overlay": True}
    toy.set(sglang={"path": str(toy.sglang.path)} if way == "folder" else fork, source_build={"base": toy.base})
    assert_refused(toy, *(["--method", "source"] if way == "source build" else []), naming="srt/hub.py: line 1")


def test_a_secret_in_a_wheel_that_no_index_serves(toy, tmp_path):
    (tmp_path / "built").mkdir()
    wheel = write_wheel(tmp_path / "built", "mine", "1.0", {"mine/hub.py": f"TOKEN = '{HUB_TOKEN}'\n"})
    with serving(lambda request: request.reply(200, wheel.read_bytes())) as host:
        toy.set(python={"packages": [f"mine @ http://{host}/{wheel.name}"]})
        assert_refused(toy, naming="mine/hub.py")


def test_a_folder_source_leaves_out_what_git_ignores_and_says_so(toy):
    toy.sglang.commit({".gitignore": ".env.local\n*.csv\nlocal/\n", "python/sglang/tracked.csv": "kept"})
    ignored = {".env.local": f"HF_TOKEN={HUB_TOKEN}", "local/notes.txt": "", "srt/run.csv": ""}
    write_files(toy.sglang.path / "python/sglang", {**ignored, "srt/untracked.py": ""})
    built = toy.build("--sglang", toy.sglang.path)
    added = {name.removeprefix(f"{SGLANG_AT}/") for name in flattened(built)}
    assert {"tracked.csv", "srt/untracked.py"} <= added and added.isdisjoint(ignored)
    assert "as git ignores them: python/sglang/.env.local, python/sglang/local" in str(stage(built, "overlay"))


def test_an_unpacked_package_in_an_ignored_folder_of_another_checkout_is_whole(toy):
    toy.aiter.commit({".gitignore": "unpacked/\n"})
    folder = shutil.copytree(toy.sglang.path / "python", toy.aiter.path / "unpacked")
    assert f"{SGLANG_AT}/launch_server.py" in flattened(toy.build("--sglang", folder))


@pytest.mark.upstream
@pytest.mark.parametrize("release", ["0.5.14", *(pytest.param(r, marks=pytest.mark.long) for r in ("0.5.23", "1.0.1"))])
def test_sglangs_own_files_raise_no_alarm(release, monkeypatch):
    from builder.support.secret_files import secret_in_file

    monkeypatch.undo()  # pip's own index
    files = [file for file in releases.sglang_tree(release).package_folder.rglob("*") if file.is_file()]
    assert len(files) > 2000
    assert {str(file): what for file in files if (what := secret_in_file(str(file), file.read_bytes()))} == {}
