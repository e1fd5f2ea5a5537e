"""`skipped-weights`: what sglang's loader passes over without a word."""

import re
from collections.abc import Iterable, Iterator, Mapping

from builder.dryrun.findings import Finding
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.record import DryRun
from builder.dryrun.simulator.events import ModelBuilt, WeightsLoaded
from builder.support.shorten import first_names

_BORROWED = re.compile(r"(embed_tokens|embed|lm_head|head)\.weight$")  # by the draft, from the target
_MAY_STAY_EMPTY = re.compile(rf"{_BORROWED.pattern}|(\b[kvq]|kv|input|prob)_scale$")  # the scales have defaults
_BLOCK = re.compile(r".*?\b(?:layers|blocks|mtp)\.(\d+)\.")
_OPTIONAL_PART = re.compile(r"mtp|nextn|vis(ion|ual)|audio|projector|patch_merge|talker|image_", re.IGNORECASE)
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


def _block_of(tensor: str) -> str | None:
    block = _BLOCK.match(tensor)
    return block[0] if block else None


def _may_be_left_out(tensor: str, blocks_read: set[str | None], model: ModelFiles) -> bool:
    """A server need not run the drafts or the towers that a checkpoint holds."""
    checkpoint = model.checkpoint
    block = _BLOCK.match(tensor)
    is_past_the_last = bool(block) and int(block[1] if block else 0) >= (checkpoint.number("num_hidden_layers") or 0)
    is_optional = is_past_the_last or bool(_OPTIONAL_PART.search(tensor))
    if _BORROWED.search(tensor):
        return is_optional or any(part.get("tie_word_embeddings") for part in (checkpoint.config, checkpoint.language))
    return is_optional and (block is None or block[0] not in blocks_read)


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
    if set(loads) != set(run.by_role(ModelBuilt)):
        return
    modules = [tensor for tensor in unread if tensor.rpartition(".")[0] not in layers_read]
    blocks_read = {_block_of(tensor) for tensor in read}
    if needed := _families(tensor for tensor in modules if not _may_be_left_out(tensor, blocks_read, model)):
        yield _finding(f"the checkpoint has {_listed(needed)}, and the loader uses nothing of them", needed, run, model)
    if others := [family for family in _families(modules) if family not in needed]:
        notes.append(f"{run.profile.name}: the loader does not use some of {_listed(others)}")
