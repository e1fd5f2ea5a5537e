"""Record a repository in which an earlier dayzero has released the toy recipe, with that machine's records.

usage: python -m tests.compat.record_published CHECKOUT_OF_THE_RELEASE FOLDER
378c4f1 gates local weights; a later release gates the recipe's model. Only the GPU and the servers are replaced.
"""

import json
import sys
import tempfile
from pathlib import Path

import requests

from builder.oci.registry import ACCEPT_MANIFESTS
from tests.compat.record import RUN
from tests.compat.stored import ROOT, restore_first_workspace
from tests.helpers.registry import real_registry
from tests.helpers.repos import read_files, write_files
from tests.helpers.tools import PROJECT, sh

LATER_RUN = """
import sys, pytest
from builder.cli.main import main
from tests.helpers.instant_gpu import InstantGpu
InstantGpu(pytest.MonkeyPatch())
sys.exit(main(sys.argv[2:]))
"""


def dump(repository):
    """Each tag's digest, and every manifest and blob that the tags lead to."""
    files, tags = {}, {}

    def keep(path):
        response = requests.get(f"{repository}/{path}", headers=ACCEPT_MANIFESTS)
        response.raise_for_status()
        digest = response.headers["Docker-Content-Digest"]
        files[f"{path.partition('/')[0]}/{digest[7:]}"] = response.content
        document = response.json() if path.startswith("manifests/") else {}
        for entry in document.get("manifests", ()):
            keep(f"manifests/{entry['digest']}")
        for entry in filter(None, [document.get("config"), *document.get("layers", ())]):
            keep(f"blobs/{entry['digest']}")
        return digest

    for tag in requests.get(f"{repository}/tags/list").json()["tags"]:
        tags[tag] = keep(f"manifests/{tag}")
    return {**files, "tags.json": json.dumps(tags, indent=2, sort_keys=True) + "\n"}


def record(release, root):
    is_first = (release / "builder/pipeline").is_dir()
    program = RUN.format(project=str(PROJECT)) if is_first else LATER_RUN

    def run(*words):
        env = {"PYTHONPATH": str(release), "DAYZERO_CACHE": str(root / "cache"), "PATH": "/usr/bin:/bin"}
        sh(sys.executable, "-c", program, 0, *words, cwd=root / "workspace", env=env)

    restore_first_workspace(root)
    run("build")
    run("smoke", "--out", root / "out", *(["--model-path", "/models/model"] if is_first else []))
    with real_registry(root / "registry") as registry:
        run("publish", f"{registry.host}/image:1")
        files = {f"repository/{name}": data for name, data in dump(f"http://{registry.host}/v2/image").items()}
    for name, data in read_files(root).items():
        if name.startswith(("cache/builds/", "cache/reports/")):
            files[name] = data.replace(bytes(root), ROOT)
    return files


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_files(sys.argv[2], record(Path(sys.argv[1]).absolute(), Path(scratch)))
