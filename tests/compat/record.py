"""Record what a release stores, by running that release.

usage: python -m tests.compat.record CHECKOUT_OF_THE_RELEASE FOLDER
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.compat.stored import BISECT, ROOT, bisect_folder
from tests.helpers.bisecting import grow
from tests.helpers.repos import read_files, write_files
from tests.helpers.scripted_server import scripted
from tests.helpers.tools import PROJECT, sh
from tests.helpers.toy import MODEL, SGLANG, Toy

# The release's own gate writes the report. Only the GPU and the containers are replaced.
RUN = """
import contextlib, json, sys
from builder.cli.main import main
from builder.gate.report import Check
from builder.pipeline import smoking, targets
from builder.runners.server.client import Server
sys.path.append({project!r})
from tests.helpers.scripted_server import scripted

@contextlib.contextmanager
def launched(runner, profile, model, log, *rest):
    log.write_text("The server is fired up\\n")
    with scripted(depth=profile.speculation.steps if profile.speculation else 0) as url:
        yield Server(url, 60)

smoking.launched = launched
smoking.run_quick = lambda *_: [Check(name, "pass", "scripted") for name in ("gpu", "patched-files")]
smoking.open_target = lambda manifest, ref, worker, context, **_: targets.Target(
    None, targets.image_to_use(manifest, ref, context)[0].digest, ["gfx950"]
)
sys.exit(main(sys.argv[2:]) != int(sys.argv[1]))
"""


def record(release, root):
    def run(*words, code=0):
        env = {"PYTHONPATH": str(release), "DAYZERO_CACHE": str(root / "cache"), "PATH": "/usr/bin:/bin"}
        sh(sys.executable, "-c", RUN.format(project=str(PROJECT)), code, *words, cwd=root / "workspace", env=env)

    toy = Toy(root)
    del toy.recipe["smoke"]
    toy.set(**{name: {**toy.recipe[name], "git": f"../../{name}"} for name in ("sglang", "aiter")})
    toy.set(base={"image": "oci:../../base"})
    for name, commit in zip(("good", "bad"), grow(toy.sglang, 16, 11)[::16], strict=True):
        toy.sglang.git("tag", name, commit)
    toy.sglang.commit({MODEL: SGLANG["srt/model.py"].replace("line_10 = 10", "line_10 = 'theirs'")})
    run("build", "--out", root / "image")
    run("smoke", "--out", root / "measured")
    with scripted(depth=5, first_token_seconds=0.01, steps_a_chunk=1, tells_time=False) as url:
        small = ["--input-tokens=200", "--output-tokens=60", "--rates=20", "--seconds=0.5", "--requests=3"]
        run("bench", "--url", url, *small, "--out", root / "measured")
    run(*BISECT, "--max-trials=4", "--out", root / "bisection", code=1)
    run("rebase", "--sglang", "main", code=1)
    for repo in (toy.sglang, toy.aiter):
        repo.git("bundle", "create", root / f"{repo.path.name}.bundle", "--all")
    shutil.copy(bisect_folder(root) / "state.json", root / "bisect-state.json")
    shutil.copy(next(root.glob("cache/work/*/rebase/state.json")), root / "rebase-state.json")
    shutil.copy(release / "patches/proofs/0002-alias-mtp-quant-prefix.py", root / "proof.py")
    kept = ("workspace/", "base/", "image/", "measured/", "bisect-state", "rebase-state", "proof.py")
    files = {name: data for name, data in read_files(root).items() if name.startswith(kept) or name.endswith(".bundle")}
    return {
        name: data.replace(bytes(root), ROOT)
        for name, data in files.items()
        if not name.endswith((".log", ".xml", "/tried"))
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_files(sys.argv[2], record(Path(sys.argv[1]).absolute(), Path(scratch)))
