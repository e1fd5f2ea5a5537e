"""Which aiter goes with a release of sglang. Its tags and wheels do not say, and the pin has at times moved backwards."""

import re
from collections.abc import Callable
from typing import NamedTuple

from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.installed import locate_packages
from builder.recipe.sources.remotes import fetch_commit, resolve_ref
from builder.recipe.upstreams import AITER
from builder.support.errors import BadInput, Unavailable
from builder.support.files import MB, read_utf8

_DOCKERFILE = "docker/rocm.Dockerfile"
_STAGE = re.compile(r"^FROM \S+ AS (gfx\w+)(?:-rocm(\d+))?\s*$(.*?)(?=^FROM |\Z)", re.MULTILINE | re.DOTALL)
_PIN = re.compile(r'^(?:ENV|ARG) AITER_COMMIT(?:_DEFAULT)?="?([\w.-]+)', re.MULTILINE)
_PLAIN_STAGES_ROCM = "700"


class FoundAiter(NamedTuple):
    commit: str
    origin: str


def pin_in_dockerfile(text: str, gpu: str, base: str) -> str | None:
    """That of the stage for this GPU and the base's ROCm; or else the one that all the GPU's stages share."""
    pins = {
        (rocm or _PLAIN_STAGES_ROCM).rstrip("0"): pin[1]
        for stage_gpu, rocm, body in _STAGE.findall(text)
        if stage_gpu == gpu and (pin := _PIN.search(body))
    }
    flavour = re.search(r"rocm(\d+)-", base)  # a tag says rocm10 where a stage says rocm1000
    if flavour and flavour[1].rstrip("0") in pins:
        return pins[flavour[1].rstrip("0")]
    return next(iter(pins.values())) if len(set(pins.values())) == 1 else None


def _as_a_commit(ref: str | None, inputs: Inputs) -> str | None:
    if ref is None or re.fullmatch(r"[0-9a-f]{40}", ref):
        return ref
    return resolve_ref(inputs.manifest.pins["aiter"].git, ref, inputs.context)


def _in_the_checkout(inputs: Inputs) -> str | None:
    filesystem = ImageFilesystem(inputs.image(), inputs.context)
    return locate_packages(filesystem, [AITER], inputs.manifest.package_paths, inputs.manifest.base)["aiter"].commit


def _in_the_config(inputs: Inputs) -> str | None:
    return _as_a_commit(inputs.image().environment.get("AITER_COMMIT") or None, inputs)


def _in_the_dockerfile(inputs: Inputs) -> str | None:
    manifest = inputs.manifest
    pin = manifest.pins["sglang"]
    if not pin.is_remote or manifest.is_overlaid("sglang"):  # an overlay stays on another release's base
        return None
    commit = (
        pin.commit or inputs.lock.sources["sglang"].commit or resolve_ref(pin.git, str(pin.git_ref), inputs.context)
    )
    file = fetch_commit(pin.git, commit, inputs.context, only=[_DOCKERFILE]) / _DOCKERFILE
    return (
        _as_a_commit(pin_in_dockerfile(read_utf8(file, MB), manifest.gpu, manifest.base), inputs)
        if file.is_file()
        else None
    )


def aiter_of(inputs: Inputs, *, reads_layers: bool = False) -> FoundAiter | None:
    """For the recipe's base and sglang. A config or a Dockerfile is a hint, which a build checks against the base's files."""
    places: dict[str, Callable[[Inputs], str | None]] = {
        "the base's config": _in_the_config,
        f"upstream's Dockerfile at sglang {inputs.manifest.pins['sglang'].label}": _in_the_dockerfile,
    }
    if reads_layers:
        places = {"the base's own checkout": _in_the_checkout, **places}
    for origin, find in places.items():
        try:
            if commit := find(inputs):
                return FoundAiter(commit, origin)
        except (Unavailable, BadInput):
            continue  # the caller says so if no place tells
    return None


def did_not_move(inputs: Inputs) -> str:
    manifest = inputs.manifest
    return (
        f"aiter did not move, and stays at {manifest.pins['aiter'].label}: neither the base nor upstream's Dockerfile "
        f"said which goes with sglang {manifest.pins['sglang'].label}. Name it with --aiter"
    )
