"""`dayzero quantize`."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from builder.dryrun.model_files import ModelFiles, model_files, with_contents
from builder.quantize.fitting import ExcludeChanges, LoadCheck, fit
from builder.quantize.output import Output, clear_staging, require_usable
from builder.quantize.plan import Plan, Planner, bytes_of
from builder.quantize.quark import QuarkJobs
from builder.quantize.source import RECORD, Source, open_source
from builder.recipe.quantize_section import QUARK_VERSION, SCHEMES, QuantizeSettings
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.workers import HERE, Where
from builder.support.errors import BadInput, CheckFailed, Unavailable
from builder.support.files import content_key, read_versioned_json, sha256_file
from builder.support.suggest import did_you_mean

RECORD_FORMAT = 1
_ANOTHER_OUT = "move it away, or name another --out"


@dataclass(frozen=True)
class Quantized:
    out: Path
    record: dict[str, Any]  # as in the checkpoint; without files and errors for a plan
    written: int = 0  # the shards that this call made

    def to_json(self) -> dict[str, Any]:
        return {**self.record, "out": str(self.out), "written": self.written}


def require_loaded(check: LoadCheck, what: str, hint: str) -> None:
    if check.result == "fail":
        raise CheckFailed(f"{check.sglang} would not load {what}", details=check.details[:5], hint=hint)
    if check.result == "not-run":
        raise Unavailable(f"{what} could not be tried in {check.sglang}", details=check.details[:5], hint=hint)


def _fitted(recipe: Recipe, planner: Planner, python: str | Path | None, trust_remote_code: bool) -> ExcludeChanges:
    files = model_files(planner.source.checkpoint, recipe.context, trust_remote_code=trust_remote_code)

    def draft(aliases: set[str], built_plain: set[str]) -> ModelFiles:
        plan = planner.plan(built_plain)
        return with_contents(files, plan.config(aliases)["quantization_config"], plan.tensors)

    found = fit(recipe.inputs, draft, python, may_exclude=True)
    hint = "change the excludes, the scheme or the recipe; --no-check writes it all the same"
    require_loaded(found.checks[-1], "the planned checkpoint", hint)
    return found


def _record_of(plan: Plan, found: ExcludeChanges, quark: str) -> dict[str, Any]:
    source = plan.source
    return {
        "format": RECORD_FORMAT,
        "source": {"model": source.name, "revision": source.revision},
        "quark": quark,
        "scheme": plan.settings["scheme"],
        "template": plan.settings["template"],
        "exclude": plan.exclude,
        "aliases": sorted(found.aliases - set(plan.exclude)),
        "checks": [check.to_json() for check in found.checks],
        "notes": [*plan.notes, *([f"not copied: {', '.join(source.left_out[:10])}"] if source.left_out else [])],
        "tensors": sum(len(shard.origins) for shard in plan.shards),
        "bytes": {"source": sum(map(bytes_of, source.shards.values())), "output": bytes_of(plan.tensors)},
    }


def _made_before(out: Path, record: dict[str, Any], source: Source, recipe: Recipe) -> dict[str, Any]:
    stored = read_versioned_json(out / RECORD, newest=RECORD_FORMAT, hint=_ANOTHER_OUT)
    if differing := [
        key for key in ("source", "quark", "scheme", "exclude", "aliases") if stored.get(key) != record[key]
    ]:
        raise BadInput(f"{out} holds a checkpoint with another {' and '.join(differing)}", hint=_ANOTHER_OUT)
    hashes = {out / name: digest for name, digest in stored.get("files", {}).items()}
    if not source.revision:
        hashes |= {source.folder / name: digest for name, digest in stored.get("source_files", {}).items()}
    with recipe.context.progress.task(f"checking the files of {out}"):
        for file, digest in hashes.items():
            if not file.is_file() or sha256_file(file) != digest:
                raise BadInput(f"{out} was made before, and {file} has changed since", hint=_ANOTHER_OUT)
    return stored


def quantize(
    recipe: Recipe,
    model: str | None = None,
    *,
    out: str | Path,
    scheme: str | None = None,
    template: str | None = None,
    exclude: Sequence[str] = (),
    include: Sequence[str] = (),
    check: bool = True,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    device: str = "cpu",
    python: str | Path | None = None,
    check_python: str | Path | None = None,
    image: str | None = None,
    where: Where = HERE,
) -> Quantized:
    """Quantise a hub model or a folder, by default the recipe's. `dry_run` plans and checks, and reads no weight.

    `python` is Quark's interpreter, and `check_python` that of sglang's dry run.
    """
    manifest = recipe.manifest
    context = recipe.context
    lock = recipe.inputs.lock
    settings = manifest.quantize or QuantizeSettings()
    out = Path(os.path.realpath(os.path.expanduser(out)))
    if not (model := model or settings.source):
        raise BadInput("no model is named", hint=f"give one, or set source under [quantize] in {manifest.path.name}")
    if (scheme := (scheme or settings.scheme).lower()) not in SCHEMES:
        raise BadInput(f"there is no scheme {scheme!r}", hint=did_you_mean(scheme, SCHEMES))
    locked = lock.quantize if model == settings.source else None
    version = lock.quantize.quark if lock.quantize else QUARK_VERSION
    jobs = QuarkJobs(recipe, version, python, device, image, where)
    source = open_source(model, locked.revision if locked else None, context)
    require_usable(out, source)
    quark = jobs.describe()
    if lock.quantize and quark.version != version:
        raise BadInput(f"{python} has Quark {quark.version}, and the recipe pins {version}", hint="set quantize.quark")
    if SCHEMES[scheme] not in quark.schemes:
        raise BadInput(f"Quark {quark.version} has no scheme {SCHEMES[scheme]}", hint="pin a later one")
    wishes = (template or settings.template, [*settings.exclude, *exclude], [*settings.include, *include])
    planner = Planner(source, quark, SCHEMES[scheme], *wishes)
    found = ExcludeChanges(checks=[LoadCheck("sglang", "not-run", ["left out by --no-check"])])
    if check:
        found = _fitted(recipe, planner, check_python, trust_remote_code)
    plan = planner.plan(found.built_plain)
    record = json.loads(json.dumps(_record_of(plan, found, quark.version)))
    if locked and not dry_run:
        recipe.lock_file.save(replace(lock, quantize=replace(locked, revision=source.revision)))
    busy = Unavailable(f"{out} is being made already", hint="wait for that run, or stop it")
    with context.cache.lock(f"quantize-{content_key(str(out))[:16]}", busy):
        if (out / RECORD).exists():
            record = _made_before(out, record, source, recipe)
            clear_staging(out)
            return Quantized(out, record)
        output = Output(out, plan, quark.version, device, context)
        output.require_room(waiting := output.waiting(), jobs.pool.size)
        if dry_run:
            return Quantized(out, record)
        output.make(waiting, jobs)
        return Quantized(out, output.finish(plan.config(found.aliases), record), len(waiting))
