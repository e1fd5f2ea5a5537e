"""`--gpu`: a recipe as it would be for another GPU."""

from dataclasses import replace

from builder.dryrun.gpus import GPU_MODELS
from builder.recipe.sources.inputs import Inputs
from builder.recipe.upstreams import COMPUTE_UNITS
from builder.support.errors import BadInput
from builder.support.suggest import did_you_mean

_IN_UPSTREAMS_TAGS = {"gfx950": "mi35x", "gfx942": "mi30x"}


def on_gpu(inputs: Inputs, name: str | None) -> Inputs:
    manifest = inputs.manifest
    names = {**{gpu: gpu for gpu in GPU_MODELS}, **{card.model.lower(): gpu for gpu, card in GPU_MODELS.items()}}
    if name and name.lower() not in names:
        raise BadInput(f"--gpu is {name!r}", hint=did_you_mean(name, names))
    if not name or (gpu := names[name.lower()]) == manifest.gpu:
        return inputs
    old = _IN_UPSTREAMS_TAGS[manifest.gpu]
    base = manifest.base
    if old in base:
        base = base.partition("@")[0].replace(old, _IN_UPSTREAMS_TAGS[gpu])
    # Its tables, and the rows that it requires, are for the other GPU.
    return inputs.with_manifest(
        replace(manifest, gpu=gpu, compute_units=COMPUTE_UNITS[gpu], base=base, tables=(), required_tokens={})
    )
