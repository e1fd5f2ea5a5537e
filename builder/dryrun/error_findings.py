"""From an error in a dry run to a finding, or to the reason why something was not checked."""

import re
from dataclasses import asdict
from typing import Any

from builder.dryrun.findings import Finding, Stop
from builder.dryrun.record import DryRun
from builder.dryrun.simulator.events import Error
from builder.recipe.gpu_models import GIB

# The flags that we add, and what this machine has or lacks.
_OF_OUR_MAKING = re.compile(
    r"skip.tokenizer.init|dummy|\bport\b.*(in use|not available)|host memory|torchao", re.IGNORECASE
)
_ABOUT_MEMORY = re.compile(r"not enough .*memory|no GPU memory|out of memory|mem.fraction.static", re.IGNORECASE)
_STAGES = {
    "set-up": "setting up",
    "import": "importing sglang",
    "flags": "resolving the flags",
    "build": "building the {role} model",
    "load": "loading the {role} model's weights",
    "prepare": "preparing the {role} model's weights",
    "start-up": "starting the server",
    "forward": "running the {role} model",
}
# The server has started by the time that these come.
_LATER_REQUESTS = {
    "full chunk": "a long prompt",
    "sampled": "a sampled request",
    "other sizes": "a batch of that size",
}


def finding_kind(error: Error) -> str | None:
    """None where the fault may be ours."""
    message = error.message
    if error.by_parser:
        return "launch-args"
    if error.kind == "ours" or error.site.guessed or (not error.site.file and error.kind != "broken-code"):
        return None
    if error.need:
        return "start-up"
    if error.follows_another or _OF_OUR_MAKING.search(message):
        return None
    if error.kind == "cuda-only-import":
        return "cuda-only-import"
    if error.kernel:
        return "triton-kernel"
    if error.kind == "refusal" and error.stage == "flags" and re.search(r"(?<![\w-])--[a-z]", message):
        return "launch-args"
    return "memory" if _ABOUT_MEMORY.search(message) else "start-up"


def _remedy(kind: str, error: Error, run: DryRun) -> str:
    if error.need:
        library = error.need.module.partition(".")[0]
        return f"pin a sglang and a build of {library} that go together, or patch one of them"
    if error.lacking_type:
        return "serve the model in FP8 on this GPU, or on a GPU that has the type"
    if error.in_aiter and kind == "start-up":
        return "choose another tp, draft depth, cache type, backend or weight format, or pin a later sglang and aiter"
    return {
        "cuda-only-import": "look for a flag or variable that turns this path off, or patch it, or pin a later sglang",
        "memory": "raise tp or --mem-fraction-static, or serve a smaller format",
        "launch-args": f"correct the args of the profile {run.profile.name}",
        "triton-kernel": "choose another backend, or patch the kernel; `audit --image --compile` asks the image's own Triton",
    }.get(kind, "change the profile's flags as sglang says, or patch it, or pin a later sglang")


def finding_of(kind: str, error: Error, run: DryRun, manifest_path: str) -> Finding:
    facts: dict[str, Any] = {"profile": run.profile.name, "stage": error.stage, "role": error.role}
    words = error.message
    if error.tensor:
        words += f" (at {error.tensor})"
    if error.in_aiter:
        words += f" (in {error.in_aiter})"
    if error.need:
        facts["needs"] = asdict(error.need)
        if words.startswith("NameError"):
            words += f", since its import of {error.need.name} from {error.need.module} failed"
    if error.kernel:
        facts["kernel"] = error.kernel
    if kind == "cuda-only-import":
        words = f"it imports {error.module}, which ROCm lacks"
        facts["module"] = str(error.module)
    if kind == "memory":
        words += f" (the weights take {run.weight_bytes / GIB:.0f} GiB of each GPU)"
    later = _LATER_REQUESTS.get(error.request or "")
    stops: Stop = "request" if later else "start"
    consequence = f"the server stops at {later}" if later else "the server does not start"
    file, line = (manifest_path, 1) if kind == "launch-args" else (error.site.file, error.site.line)
    message = f"{run.profile.name} ({run.profile.layout}), {_STAGES[error.stage].format(role=error.role)}: {words}"
    return Finding(kind, file, line, message, consequence, _remedy(kind, error, run), facts, stops=stops)


def why_unchecked(error: Error) -> str:
    doing = _STAGES[error.stage].format(role=error.role)
    what = f"the rest of {error.layer}" if error.layer else f"what follows {doing}"
    if error.kernel:
        what = f"the compile of {error.kernel}"
    where = f" at {error.site.file}:{error.site.line}" if error.site.file else ""
    return f"{what}: the simulator does not support what comes next{where}: {error.message[:200]}"
