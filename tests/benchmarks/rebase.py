"""Fifty patches on real sglang 0.5.14, carried to later releases by us and by three other tools.

Files and places are drawn at random from the old release alone, with no look at what upstream changed.
Each tool skips a patch that it cannot carry and goes on.
"""

import ast
import json
import os
import random
import shutil
import statistics
import subprocess
import zipfile
from functools import partial

from tests.benchmarks.measuring import command, install_alone, show, timed
from tests.helpers import releases
from tests.helpers.repos import IDENTITY, Repo
from tests.helpers.tools import tool

COUNT = 50


def _edit(source, kind, number, rng):
    """The file with one change of a kind that real series make, or None if it has no place for one."""
    lines, tree = source.splitlines(keepends=True), ast.parse(source)
    nodes = list(ast.walk(tree))
    if kind == "import":
        places = [(n.end_lineno, f"import vendor_hook_{number}\n") for n in tree.body if isinstance(n, ast.ImportFrom)]
    elif kind == "function":
        places = [(len(lines), f"\n\ndef vendor_helper_{number}():\n    return {number}\n")]
    elif kind == "entry":
        lists = [
            n
            for n in nodes
            if isinstance(n, ast.List)
            and n.elts
            and lines[n.end_lineno - 2].endswith(",\n")
            and n.elts[-1].end_lineno < n.end_lineno
        ]
        places = [(n.end_lineno - 1, f'{" " * n.elts[-1].col_offset}"vendor_{number}",\n') for n in lists]
    else:
        returns = [n for n in nodes if isinstance(n, ast.Return) and lines[n.lineno - 1].lstrip().startswith("return")]
        places = [(n.lineno - 1, f"{' ' * n.col_offset}_vendor_trace = {number}\n") for n in returns]
    if not places:
        return None
    place, text = rng.choice(places)
    return "".join([*lines[:place], text, *lines[place:]])


def _write_series(repo, folder):
    rng, package = random.Random(0), repo.path / "python/sglang"
    files = sorted(path for part in ("srt", "jit_kernel") for path in (package / part).rglob("*.py"))
    sizes, names = [path.stat().st_size for path in files], []  # patches land where the code is
    while len(names) < COUNT:
        (path,) = rng.choices(files, sizes)
        kind = ("import", "function", "entry", "body", "body")[len(names) % 5]
        if edited := _edit(path.read_text(), kind, len(names), rng):
            names.append(f"{len(names) + 1:04}-{kind}.patch")
            path.write_text(edited)
            repo.git("commit", "-qam", names[-1])
            repo.export(folder / names[-1])
    return names


def _succeeds(repo, *words, **env):
    return (
        subprocess.run(words, cwd=repo.path, env={**os.environ, **IDENTITY, **env}, capture_output=True).returncode == 0
    )


def _git_am(repo, folder, names):
    return sum(
        _succeeds(repo, "git", "am", "-3", folder / name) or not _succeeds(repo, "git", "am", "--skip")
        for name in names
    )


def _git_rebase(repo, folder, names):
    skipped, is_done = (
        0,
        _succeeds(repo, "git", "-c", "merge.directoryRenames=true", "rebase", "--onto", "HEAD", "old", "series^0"),
    )
    while not is_done:
        skipped, is_done = skipped + 1, _succeeds(repo, "git", "rebase", "--skip")
    return len(names) - skipped


def _quilt(repo, folder, names):
    carried = []
    for name in names:
        (folder / "order").write_text("".join(f"{entry}\n" for entry in [*carried, name]))
        if _succeeds(repo, tool("quilt"), "push", QUILT_PATCHES=str(folder), QUILT_SERIES="order"):
            carried.append(name)
    return len(carried)


def _import_release(repo, release, branch):
    """Returns the seconds from the wheel to its commit."""
    shutil.rmtree(repo.path / "python", ignore_errors=True)
    with zipfile.ZipFile(releases.sglang_wheel(release)) as wheel:
        members = [name for name in wheel.namelist() if name.startswith("sglang/") and not name.endswith(".so")]
        seconds = timed(lambda: (wheel.extractall(repo.path / "python", members), repo.commit({})))
    repo.git("branch", branch)
    return seconds


def run(folder):
    repo, patches = Repo(folder / "repo"), folder / "patches"
    program, importing = install_alone(folder / "venv"), {"old": _import_release(repo, "0.5.14", "old")}
    names = _write_series(repo, patches)
    repo.git("branch", "series")
    os.environ["DAYZERO_MIRROR"] = str(releases.mirror_of(folder / "mirror", "0.5.14", "0.5.16", "0.5.17"))
    for release in ("0.5.16", "0.5.17"):
        repo.git("checkout", "-qf", "--detach", "old")
        importing[release], counts, times = _import_release(repo, release, f"v{release}"), {}, {}
        for label, carry in {"git am -3": _git_am, "git rebase": _git_rebase, "quilt push": _quilt}.items():
            repo.git("checkout", "-qf", "--detach", f"v{release}")
            seconds = times[label] = timed(
                lambda label=label, carry=carry, counts=counts: counts.update({label: carry(repo, patches, names)})
            )
            repo.git("clean", "-qfdx")
            show(f"0.5.14 to {release}: {label}", f"{counts[label]} of {COUNT} in {seconds:.1f} s")

        def status(change=None, release=release):
            if change:
                change.write_text(change.read_text().replace("vendor_hook", "vendor_hookx"))
            words = ["patch", "status", "--patches", patches, "--sglang", release, "--json"]
            cache = str(folder / f"cache-{release}")
            return json.loads(command(*words, codes=(0, 1), program=program, DAYZERO_CACHE=cache))["patches"]

        cold, warm, report = timed(status), timed(status), status()
        carried = sum(entry["state"] in ("applies", "rebased", "upstream") for entry in report)
        reviewed = sum(bool(entry["review"]) for entry in report)
        best = max(counts.values())
        summary = f"{carried} of {COUNT} in {cold:.1f} s, {reviewed} for review"
        show(
            f"0.5.14 to {release}: dayzero, cold",
            summary,
            f"more than {best}" if reviewed else f"{best}",
            carried >= best + bool(reviewed),
        )
        show("  warm patch status", f"{warm:.2f} s", "within 5 s", warm < 5)
        by_git = importing["old"] + importing[release] + times["git rebase"]
        show(
            "  cold, against git's import and rebase",
            f"{cold / by_git:.2f}x of {by_git:.1f} s",
            "under 1x",
            cold < by_git,
        )
        changed = [timed(partial(status, patches / name)) for name in names[::5] if "import" in name][:5]
        ratio = statistics.median(changed) / times["git rebase"]
        said = f"{statistics.median(changed):.2f} s, {ratio:.2f}x git's rebase"
        show("  patch status after one patch changed", said, "under 0.5x", ratio < 0.5)
