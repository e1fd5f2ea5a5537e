"""A workspace around a toy upstream, for tests that need no download."""

from pathlib import Path

import tomlkit

from tests.helpers import tables
from tests.helpers.cli import dayzero
from tests.helpers.images import AITER_AT, SGLANG_AT, Built, make_layout, under
from tests.helpers.repos import Repo, write_files

SGLANG = {
    "__init__.py": "",
    "launch_server.py": "import json, os, sys\nprint(json.dumps([sys.argv[1:], os.environ.get('MODE')]))\n",
    "srt/model.py": "".join(f"line_{number} = {number}\n" for number in range(1, 31)),
    "jit_kernel/csrc/copy.cuh": "#pragma once\n#include <cuda_runtime.h>\nvoid copy();\n",
}
AITER = {
    "__init__.py": "",
    "configs/tuned_fmoe.csv": tables.table(tables.row(model_dim=7168)),
    "configs/model_configs/other_tuned_fmoe.csv": tables.table(tables.row(model_dim=4096)),
    "ops/flydsl/moe_kernels.py": tables.REGISTRY_SOURCE,
}
SHORT_SOAK = {"soak_seconds": 0, "soak_clients": 2}
PATCHED_MODEL = SGLANG["srt/model.py"].replace("line_10 = 10", "line_10 = 'patched'")
MODEL = "python/sglang/srt/model.py"


def base_layer(sglang=SGLANG, aiter=AITER):
    return {**under(SGLANG_AT, sglang), **under(AITER_AT, aiter)}


class Toy:
    def __init__(self, folder, name="toy", labels=None):
        self.folder, self.name = Path(folder), name
        self.root = self.folder / "workspace"
        self.sglang = Repo(self.folder / "sglang", under("python/sglang", SGLANG))
        self.aiter = Repo(self.folder / "aiter", under("aiter", AITER))
        self.base = make_layout(
            self.folder / "base", [{"etc/os": "toy"}, base_layer()], settings=labels and {"Labels": labels}
        )
        self.manifest = self.root / f"manifests/{name}.toml"
        self.lock = self.root / f"manifests/{name}.lock.json"
        self.patches = self.root / "patches/sglang"
        self.sglang.patch(self.patches / "0001-fix.patch", {MODEL: PATCHED_MODEL}, "Fix the model")
        self.write_table(tables.row(token=16), tables.row(token=32))
        self.recipe = {
            "model": "toy/model",
            "gpu": "gfx950",
            "sglang": {"git": str(self.sglang.path), "commit": self.sglang.head},
            "aiter": {"git": str(self.aiter.path), "commit": self.aiter.head},
            "base": {"image": self.base},
            "smoke": SHORT_SOAK,
            "moe": {
                "shape": {
                    "model_dim": 6144,
                    "inter_dim": 2048,
                    "experts": 256,
                    "topk": 8,
                    "fused_shared_experts": 1,
                    "quant": "mxfp4",
                },
                "tables": [{"file": "moe/own.csv"}],
            },
            "profiles": {
                "fast": {"tp": 4, "speculation": {"steps": 5, "topk": 1, "draft_tokens": 6}, "env": {"MODE": "a b"}}
            },
        }
        self.set()

    def set(self, **sections):
        self.recipe.update(sections)
        write_files(self.root, {f"manifests/{self.name}.toml": tomlkit.dumps(self.recipe)})

    def write_table(self, *rows):
        write_files(self.root, {"manifests/moe/own.csv": tables.table(*rows)})

    def run(self, *arguments, code=0):
        return dayzero(*arguments, "--workspace", self.root, code=code)

    def build(self, *arguments):
        report = self.run("build", "--json", *arguments).json
        built = Built(report["layout"])
        built.report = report
        return built
