"""`dayzero quantize --repair`: adding sglang's own names for the unquantised layers to a checkpoint's config."""

import copy
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder.audit.quant import excludes_of
from builder.dryrun.model_files import ModelFiles, model_files, with_contents
from builder.quantize.entry import require_loaded
from builder.quantize.fitting import LoadCheck, fit
from builder.quantize.output import config_bytes
from builder.recipe.sources.checkpoint import load_checkpoint
from builder.recipe.sources.opened_recipe import Recipe
from builder.support.errors import BadInput
from builder.support.files import write_atomic
from builder.support.json_records import JsonRecord


@dataclass(frozen=True)
class Repaired(JsonRecord):
    config: Path
    added: list[str]
    checks: list[LoadCheck]
    backup: Path | None = None


def _backup_of(file: Path) -> Path:
    old = file.read_bytes()
    names = (file.with_name(f"{file.name}.orig{number or ''}") for number in itertools.count())
    backup = next(name for name in names if not name.exists() or name.read_bytes() == old)
    write_atomic(backup, old)
    return backup


def quantize_repair(
    recipe: Recipe,
    folder: str | Path,
    *,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    check_python: str | Path | None = None,
) -> Repaired:
    """Make a checkpoint of Quark's load. Only its config.json changes, and only if the dry run then loads it."""
    if not (file := Path(folder).expanduser() / "config.json").is_file():
        raise BadInput(f"there is no {file}", hint="name the checkpoint's folder")
    checkpoint = load_checkpoint(str(file), recipe.context)
    if checkpoint.quantization.get("quant_method") != "quark":
        raise BadInput(
            f"{file} is not of a checkpoint that Quark wrote", hint="`dayzero audit` finds what is wrong with it"
        )
    excludes_of(checkpoint)
    files = model_files(checkpoint, recipe.context, trust_remote_code=trust_remote_code)
    if not (tensors := files.tensors):
        raise BadInput(f"a repair goes by the stored tensors, and {files.why_no_tensors}", hint="download them")
    listed = list(checkpoint.quantization.get("exclude") or ())

    def quantization(aliases: set[str]) -> dict[str, Any]:
        return {**checkpoint.quantization, "exclude": listed + sorted(aliases - set(listed))}

    def draft(aliases: set[str], _: set[str]) -> ModelFiles:
        return with_contents(files, quantization(aliases), tensors)

    found = fit(recipe.inputs, draft, check_python, may_exclude=False)
    require_loaded(found.checks[-1], str(file.parent), "more names do not fix that, so nothing was changed")
    added = sorted(found.aliases - set(listed))
    if dry_run or not added:
        return Repaired(file, added, found.checks)
    config = copy.deepcopy(dict(checkpoint.config))
    for part in [config, *(part for part in config.values() if isinstance(part, dict))]:
        if part.get("quantization_config"):
            part["quantization_config"] = quantization(found.aliases)
    backup = _backup_of(file)
    write_atomic(file, config_bytes(config))
    return Repaired(file, added, found.checks, backup)
