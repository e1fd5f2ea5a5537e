"""A cache of its own for dry runs: a build that found an environment in the other one would use it."""

from builder.dryrun.environment import environment_for
from builder.dryrun.requirements import needs_of
from builder.support.cache import Cache
from builder.support.context import Context
from tests.helpers import releases
from tests.helpers.tools import TOOLS, tool

CONTEXT = Context(Cache(TOOLS / "dry-run-cache"))


def settings_for(folder, *sglang_releases):
    """The variables under which the command finds these releases."""
    for release in sglang_releases:
        CONTEXT.cache.remember("wheel", releases.release_key(release), vars(releases.WHEELS[release]))
    return {
        "DAYZERO_CACHE": str(CONTEXT.cache.root),
        "DAYZERO_MIRROR": str(releases.mirror_of(folder, *sglang_releases)),
    }


def make_environment(release):
    tool("micromamba")  # or torch would come with CUDA
    return environment_for(needs_of(releases.sglang_tree(release), releases.CONTEXT), release, CONTEXT)


def recipe_text(release, aiter, args=(), env=None, depth=5, gpu="gfx950", layout=(8, 1, 1)):
    """One profile. `aiter` is the line that names its source."""
    return f"""
model = "some/model"
gpu = "{gpu}"
sglang = {{ git = "https://github.com/sgl-project/sglang", release = "{release}" }}
aiter = {{ git = "https://github.com/ROCm/aiter", {aiter} }}
base.image = "oci:no-base"

[profiles.tp8]
tp = {layout[0]}
dp = {layout[1]}
ep = {layout[2]}
args = {list(args)}
speculation = {{ steps = {depth}, topk = 1, draft_tokens = {max(depth + 1, 2)} }}
env = {{ {", ".join(f"{name} = {value!r}" for name, value in (env or {}).items())} }}
"""


def of_kind(report, kind):
    return [finding for finding in report["findings"] if finding["kind"] == kind]


def moe_keys(report, *more_columns):
    """The distinct keys of the target's layers, as model_dim, inter_dim, experts and top-k."""
    columns = ("model_dim", "inter_dim", "expert", "topk", *more_columns)
    keys = [lookup["key"] for lookup in report["moe_lookups"] if lookup["part"] == "MoE layers"]
    return list(dict.fromkeys(tuple(key[column] for column in columns) for key in keys))
