"""`skipped-weights`: what sglang's loader passes over without a word."""

import re
from collections.abc import Iterable, Iterator, Mapping

from builder.dryrun.findings import Finding
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.record import DryRun
from builder.dryrun.simulator.events import ModelBuilt, WeightsLoaded
from builder.support.shorten import first_names

# The draft borrows the first two from the target; the scales have defaults.
_MAY_STAY_EMPTY = re.compile(r"(embed_tokens|lm_head|head)\.weight$|(\b[kvq]|kv|input|prob)_scale$")
_MAY_STAY_UNREAD = re.compile(r"inv_freq$|_cached$|(\b[kvq]|kv|input|output|prob)_scale$|position_ids$|\.attn\.bias$")


def _families(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in names))


def _listed(names: list[str]) -> str:
    return first_names(names, 4)


def _unfilled(loads: Mapping[str, WeightsLoaded]) -> list[str]:
    """Only a few experts are loaded, and under expert parallelism they may all be another rank's."""
    return _families(
        f"{role} {parameter}"
        for role, load in loads.items()
        for parameter in load.empty
        if not _MAY_STAY_EMPTY.search(parameter) and re.search(r"weight|scale", parameter.rpartition(".")[2])
    )


def _finding(cause: str, names: list[str], run: DryRun, model: ModelFiles) -> Finding:
    return Finding(
        "skipped-weights",
        model.checkpoint.file,
        1,
        f"{run.profile.name} ({run.profile.layout}): {cause}",
        "the server starts, and computes with wrong weights: accuracy or acceptance drops with no error",
        "make the checkpoint's names and its quantization_config agree with what sglang builds",
        {"profile": run.profile.name, "tensors": names},
    )


def skipped_weights(run: DryRun, model: ModelFiles, notes: list[str]) -> Iterator[Finding]:
    loads = run.by_role(WeightsLoaded)
    if not loads or not model.tensors:
        return
    read = {tensor for load in loads.values() for tensor in load.read}
    unread = [tensor for tensor in model.tensors if tensor not in read and not _MAY_STAY_UNREAD.search(tensor)]
    layers_read = {tensor.rpartition(".")[0] for tensor in read}
    if dropped := _families(tensor for tensor in unread if tensor.rpartition(".")[0] in layers_read):
        cause = f"the checkpoint has {_listed(dropped)}, which the loader skips although it reads the rest of the layer"
        yield _finding(cause, dropped, run, model)
    if empty := _unfilled(loads):
        yield _finding(f"no stored tensor fills {_listed(empty)}", empty, run, model)
    is_whole = set(loads) == set(run.by_role(ModelBuilt))
    if is_whole and (others := [family for family in _families(unread) if family not in dropped]):
        notes.append(f"{run.profile.name}: the loader does not use some of {_listed(others)}")
