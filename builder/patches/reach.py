"""What a change to a path of the repository means for an image."""

import re
from typing import Literal

from builder.recipe.upstreams import Upstream

Reach = Literal["runtime", "compiled", "inert"]

AITER_BUILD_SETTINGS = "aiter/jit/optCompilerConfig.json"
_COMPILED_IN_PACKAGE = re.compile(
    r"python/sglang/kernels/aot/|aiter/jit/optCompilerConfig\.json$|.*\.(rs|so|co|hsaco)$|.*/Cargo\.(toml|lock)$"
)
_INERT = re.compile(
    r"(docs\w*|test|tests|op_tests|benchmark|examples|scripts|docker|assets|\.[^/]+)/"
    r"|(.*/)?[^/]*\.(md|rst)$|(LICENSE|NOTICE|\.[^/]+)$|sgl-kernel/(tests|benchmark)/"
)
_BUILT_BESIDE_PACKAGE = re.compile(r"(sgl-kernel|sgl-model-gateway|sgl-router|rust|proto|3rdparty|python|hsa|gradlib)/")


def reach_of(upstream: Upstream, path: str) -> Reach:
    """Read when the server runs, compiled when the image is built, or never used by a server.

    An unknown path counts as compiled: refusing a layer is safer than shipping one that lacks a change.
    """
    if path.startswith(f"{upstream.package}/"):
        return "compiled" if _COMPILED_IN_PACKAGE.match(path) else "runtime"
    return "inert" if _INERT.match(path if upstream.git else path.removeprefix("src/")) else "compiled"


def is_aiter_kernel(upstream: Upstream, path: str) -> bool:
    """Whether aiter's JIT compiles or loads it where it lies, so that a layer can change it after all."""
    return upstream.name == "aiter" and path.startswith(("csrc/", "hsa/", "gradlib/", AITER_BUILD_SETTINGS))


def is_known_outside_package(path: str) -> bool:
    """Whether a path that a wheel cannot hold still looks like part of the repository."""
    return bool(_INERT.match(path) or _BUILT_BESIDE_PACKAGE.match(path)) or path.startswith(("csrc/", "setup.py"))
