"""The shipped recipe, with a table of its own, on stand-in bases of a chosen size."""

import os
import random

from tests.benchmarks.measuring import command
from tests.helpers import releases, tables
from tests.helpers.images import make_layout, tar_of
from tests.helpers.real_base import SETTINGS, sglang_layer
from tests.helpers.repos import write_files

RECIPE = 'extends = "glm-5.2-mi355x"\n[moe]\ntables = [{ file = "own.csv" }]\nrequire = { single-stream = [], throughput = [] }\n'


def workspace_in(folder):
    command("init", folder / "workspace")
    write_files(folder / "workspace/manifests", {"mine.toml": RECIPE, "own.csv": tables.table(tables.row())})
    os.environ["DAYZERO_MIRROR"] = str(releases.mirror_of(folder / "mirror", "0.5.14"))
    return folder / "workspace"


def filler(megabytes, seed=""):
    """Files that do not compress, so that unpacking them costs little beyond their size."""
    rng = random.Random(f"{megabytes}{seed}")
    return tar_of({f"opt/rocm{seed}/lib{n // 50}/{n}.so": rng.randbytes(20_000) for n in range(megabytes * 50)})


def base_in(folder, below=(), above=(), labels=None):
    layers = [*below, sglang_layer(folder / "root"), *above]
    return make_layout(folder / "layout", layers, settings={**SETTINGS, "Labels": labels or {}})
