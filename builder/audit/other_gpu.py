"""`--gpu`: a recipe as it would be for another GPU."""

from dataclasses import replace

from builder.recipe.sources.inputs import Inputs

_IN_UPSTREAMS_TAGS = {"gfx950": "mi35x", "gfx942": "mi30x"}


def on_gpu(inputs: Inputs, name: str | None) -> Inputs:
    old = inputs.manifest
    new = old.on_gpu(name) if name else old
    if new.gpu != old.gpu and _IN_UPSTREAMS_TAGS[old.gpu] in old.base:
        base = old.base.partition("@")[0].replace(_IN_UPSTREAMS_TAGS[old.gpu], _IN_UPSTREAMS_TAGS[new.gpu])
        new = replace(new, base=base)
    if (new.gpu, new.compute_units) != (old.gpu, old.compute_units):  # its rows are for the other GPU
        new = replace(new, tables=(), required_tokens={})
    return inputs if new is old else inputs.with_manifest(new)
