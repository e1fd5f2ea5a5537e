import hashlib
import os
import socket
import zipfile

import pytest

from builder.recipe.lock import LockedSource
from builder.recipe.manifest import Pin, TablePin
from builder.recipe.sources.fetch import fetch_remote, fetch_table
from builder.recipe.sources.index import list_releases
from builder.recipe.sources.remotes import fetch_commit, list_refs
from builder.recipe.upstreams import SGLANG
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed, NotFound, Unavailable
from tests.helpers.repos import Repo, git_over_http, read_files, write_files
from tests.helpers.tools import free_port

UNREACHABLE = "http://127.0.0.1:1/org/upstream"


def test_one_commit_and_one_file_over_http(tmp_path, context):
    repo = Repo(tmp_path / "upstream", {"a/table.csv": "old\n", "big": "x"})
    repo.git("config", "uploadpack.allowFilter", "true")
    old = repo.head
    repo.commit({"a/table.csv": "new\n"})
    with git_over_http(tmp_path) as host:
        url = f"http://{host}/upstream"
        pin = TablePin("table.csv", None, url, old, "a/table.csv", hashlib.sha256(b"old\n").hexdigest())
        assert fetch_table(pin, context).read_bytes() == b"old\n"
        assert read_files(fetch_commit(url, old, context)) == {"a/table.csv": b"old\n", "big": b"x"}
        with pytest.raises(NotFound):
            fetch_commit(url, "1" * 40, context)
        with pytest.raises(CheckFailed, match="not what its hash says"):
            fetch_table(TablePin("table.csv", None, url, old, "a/table.csv", "0" * 64), context)
    assert fetch_table(pin, Context(context.cache, offline=True)).read_bytes() == b"old\n"


def test_a_remote_may_take_long_to_list_its_refs_but_may_not_stay_silent(tmp_path, context, monkeypatch):
    repo = Repo(tmp_path / "upstream", {"a": ""})
    for number in range(40):
        repo.git("tag", f"v{number}")
    monkeypatch.setenv("DAYZERO_CONNECT_TIMEOUT", "2")
    with git_over_http(tmp_path, seconds_a_piece=0.15) as host:  # over 3 s in all
        assert list_refs(f"http://{host}/upstream", ["v39"], context) == {"refs/tags/v39": repo.head}
    monkeypatch.setenv("DAYZERO_STALL_TIMEOUT", "0.3")
    with git_over_http(tmp_path, seconds_a_piece=5) as host, pytest.raises(Unavailable, match=r"no answer|too slow"):
        list_refs(f"http://{host}/upstream", ["v39"], context)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(Unavailable, match="no answer"):
        list_refs(f"http://127.0.0.1:{mute.getsockname()[1]}/upstream", ["v39"], context)
    with pytest.raises(Unavailable, match=r"upstream: Failed to connect"):
        list_refs(UNREACHABLE, ["v39"], context)


def test_a_users_line_ending_setting_does_not_change_the_source(tmp_path, context, monkeypatch):
    repo = Repo(tmp_path / "upstream", {"a.py": "x\n"})
    write_files(tmp_path, {"gitconfig": "[core]\nautocrlf = true\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    assert read_files(fetch_commit(str(repo.path), repo.head, context)) == {"a.py": b"x\n"}


def test_a_mirror_serves_repositories_and_files_offline(tmp_path, context):
    repo = Repo(tmp_path / "mirror/upstream", {"a": "1"})
    write_files(tmp_path, {"first/t.csv": "another version", "mirror/tables/t.csv": "right"})
    offline = Context(context.cache, (tmp_path / "first", tmp_path / "mirror"), offline=True)
    assert read_files(fetch_commit(UNREACHABLE, repo.head, offline)) == {"a": b"1"}
    pin = TablePin("t.csv", None, UNREACHABLE, "1" * 40, "t.csv", hashlib.sha256(b"right").hexdigest())
    assert fetch_table(pin, offline).read_text() == "right"


def test_a_damaged_cache_entry_is_not_used(context):
    digest = hashlib.sha256(b"right").hexdigest()
    context.cache.add_blob(digest, [b"right"], "x").write_bytes(b"wrong")
    assert context.find_pinned(digest) is None


@pytest.fixture
def own_index(tmp_path, monkeypatch):
    def publish(release, files):
        folder = tmp_path / "index/sglang"
        folder.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(folder / f"sglang-{release}-py3-none-any.whl", "w") as wheel:
            info = f"sglang-{release}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: sglang\nVersion: {release}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            for name, text in files.items():
                wheel.writestr(name, text)
        (folder / "index.html").write_text("".join(f'<a href="{w.name}">{w.name}</a>' for w in folder.glob("*.whl")))

    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "index").as_uri())
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    return publish


def test_releases_come_through_the_users_index_settings(own_index, context):
    own_index("9.10", {"sglang/srt/a.py": "ten"})
    own_index("9.9", {"sglang/../escape.py": ""})
    assert list_releases("sglang", context) == ["9.9", "9.10"]
    tree, locked = fetch_remote(Pin(SGLANG, UNREACHABLE, release="9.10"), LockedSource({}), context)
    assert tree.read("python/sglang/srt/a.py").data == b"ten"
    assert (locked.wheel.filename, locked.commit) == ("sglang-9.10-py3-none-any.whl", None)
    with pytest.raises(BadInput, match="leaves the tree"):
        fetch_remote(Pin(SGLANG, UNREACHABLE, release="9.9"), LockedSource({}), context)


def test_git_stands_in_for_an_index_out_of_reach_and_its_password_stays_unsaid(own_index, toy, context, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hunter2@127.0.0.1:{free_port()}/simple")
    with pytest.raises(Unavailable) as raised:
        fetch_remote(Pin(SGLANG, UNREACHABLE, release="9.1"), LockedSource({}), context)
    assert "hunter2" not in str(raised.value.details)
    toy.sglang.git("tag", "v9.1")
    toy.set(sglang={"git": str(toy.sglang.path), "release": "9.1"})
    result = toy.run("build")
    assert "trying git" in result.err and "from git" in result.out
