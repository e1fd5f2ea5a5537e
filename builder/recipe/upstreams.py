"""Fixed facts about the two upstreams."""

from typing import NamedTuple


class Upstream(NamedTuple):
    name: str
    git: str
    package: str  # the import package's folder in the repository
    distribution: str  # its name on the package index
    official_path: str  # the import package's folder in upstream's ROCm image
    marker: str  # a folder that only the real package has
    source_folders: tuple[str, ...] = ()  # beside the package, which compiles its modules from them


SGLANG = Upstream(
    "sglang",
    "https://github.com/sgl-project/sglang",
    "python/sglang",
    "sglang",
    "/sgl-workspace/sglang/python/sglang",
    "srt",
)
AITER = Upstream(
    "aiter",
    "https://github.com/ROCm/aiter",
    "aiter",
    "amd-aiter",
    "/sgl-workspace/aiter/aiter",
    "configs",
    ("csrc", "hsa", "aiter_meta/csrc", "aiter_meta/hsa"),
)
KERNEL_OBJECT = ".co"  # those in aiter's hsa/ take 100 MB, and only a GPU needs them
UPSTREAMS = {upstream.name: upstream for upstream in (SGLANG, AITER)}


def installed_package(name: str, distribution: str = "") -> Upstream:
    """Any other package, laid out as most repositories have it, so that their patches' paths fit."""
    return Upstream(name, "", f"src/{name}", distribution or name, "", "")


# The key of a row in aiter's tuned MoE tables.
MOE_KIND = "tuned_fmoe"
TRITON_KIND = "triton_moe"
MOE_KEY_COLUMNS = (
    *("cu_num", "token", "model_dim", "inter_dim", "expert", "topk"),
    *("act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type", "use_g1u1", "doweight_stage1"),
)
