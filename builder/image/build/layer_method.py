"""The layer method: deterministic layers on a base, with no daemon and no root."""

from dataclasses import replace

from builder.image.aiter_modules import StaleBuilds, first_start_line
from builder.image.assembly import assemble
from builder.image.build import stages
from builder.image.build.lower_layers import Foundation, lay_foundation, wanted_layers
from builder.image.build.results import Build, BuildOptions, Missing
from builder.image.build.table_stage import bake_tables
from builder.image.contents.kind import Ingredients, items_of
from builder.image.layer_files import Item, question_for, swaps_in
from builder.image.lower_layers import label_of_records
from builder.image.safety import check_base, refuse_compiled_changes, refuse_own_image_as_base
from builder.image.secret_check import files_in_items, refuse_secrets
from builder.image.survey import Question, Survey, assumed_survey, survey_base
from builder.oci.model import Image
from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs
from builder.runners.server.benchmark_switches import faking_variables, refuse_switches
from builder.support.errors import BadInput
from builder.support.files import sha256
from builder.tables.bake import paths_for
from builder.tables.facts import flydsl_names
from builder.tables.loading import set_query_for


def patch_for_layer(inputs: Inputs, build: Build, partial: bool, layer_only: bool = False) -> dict[str, PatchedTree]:
    patched = {}
    for name in inputs.manifest.pins:
        with stages.optional(build, f"the source of {name}", partial and name != "sglang"):
            if tree := stages.patch_upstream(inputs, name, build):
                patched[name] = tree
    patched |= stages.patch_packages(inputs, build, partial or layer_only)
    for tree in patched.values():
        refuse_compiled_changes(tree)
    return patched


def locked_survey(inputs: Inputs, question: Question) -> Survey | None:
    stored = inputs.lock.images["base"].survey
    survey = Survey.from_json(stored) if stored else None
    return survey if survey and survey.answers(question) else None


def foundation_of(inputs: Inputs, build: Build) -> Foundation:
    refuse_own_image_as_base(inputs.image(), inputs.manifest.base)
    return lay_foundation(inputs, build)


def question_on(below: Image | None, contents: list[Item], made_of: Ingredients) -> Question:
    names = flydsl_names(loaded.table for loaded in made_of.tables) if made_of.tables else None
    lower = below.diff_ids[len(made_of.inputs.image().layers) :] if below else ()
    manifest = made_of.inputs.manifest
    sglang = made_of.patched["sglang"]
    question = question_for(contents, manifest, names)
    files = tuple(sorted({*question.files, *paths_for(made_of.tables, sglang)}))
    return replace(
        question, files=files, lower_layers=tuple(lower), tables=set_query_for(manifest, made_of.tables, sglang)
    )


def survey_of(inputs: Inputs, question: Question, below: Image | None = None) -> Survey:
    """`below` is the base with our lower layers, if there are any."""
    base = inputs.image()
    name = inputs.manifest.base
    refuse_own_image_as_base(base, name)
    return locked_survey(inputs, question) or survey_base(below or base, name, question, inputs.context)


def check_pins(survey: Survey, contents: list[Item], inputs: Inputs) -> list[str]:
    manifest = inputs.manifest
    pins = {name: pin for name, pin in manifest.pins.items() if not manifest.is_overlaid(name)}
    return check_base(survey, manifest.base, swaps_in(contents), pins, stages.pinned_commits(inputs))


def _refuse_what_needs_the_base(manifest: Manifest, question: Question) -> None:
    """A folder source is only reported as missing, since the recipe did not ask for its overlay."""
    asked = replace(manifest, pins={name: replace(pin, path=None) for name, pin in manifest.pins.items()})
    needing = [f"the layer of {kind.name}" for kind in wanted_layers(asked)]
    needing += ["patches to aiter's kernels"] if question.stale_modules else []
    if needing:
        raise BadInput(
            f"--layer-only cannot hold {needing[0]}: what that removes depends on the base",
            hint="build on the base",
        )


def record_survey(inputs: Inputs, survey: Survey) -> None:
    inputs.lock = inputs.lock.with_image("base", replace(inputs.lock.images["base"], survey=survey.to_json()))


def build_layer(inputs: Inputs, options: BuildOptions, build: Build, patched: dict[str, PatchedTree]) -> Image:
    manifest = inputs.manifest
    tables = stages.load_tables(inputs, build, options.partial)
    has_every_input = not build.missing
    foundation = None
    has_base = False
    if not options.layer_only:
        with stages.optional(build, "the base image", options.partial):
            stages.resolve_moving_refs(inputs)
            inputs.image()
            has_base = True
    if has_base:
        with stages.optional(build, "what goes under the patches", options.partial):
            foundation = foundation_of(inputs, build)
    made_of = Ingredients(inputs, patched, tables, below=foundation and foundation.image)
    contents = items_of(made_of, after_the_survey=False)
    question = question_on(made_of.below, contents, made_of)
    if options.layer_only:
        _refuse_what_needs_the_base(manifest, question)

    base = None
    survey = locked_survey(inputs, question)
    if foundation:
        with stages.optional(build, "the base image", options.partial):
            survey = survey_of(inputs, question, foundation.image)
            base = inputs.image()
            for document in (base.manifest_bytes, base.config_bytes):  # for the provenance
                inputs.context.cache.add_blob(sha256(document), [document], manifest.base)
    if base is None:
        build.missing += [Missing(f"the layer of {kind.name}", "it needs the base") for kind in wanted_layers(manifest)]
    if survey:
        unconfirmed = check_pins(survey, contents, inputs)
        if has_every_input:
            record_survey(inputs, survey)

    made_of = made_of._replace(baked=bake_tables(made_of, build, survey, has_every_input=has_every_input))
    contents += items_of(made_of, after_the_survey=True)
    refuse_secrets(files_in_items(contents), inputs)

    if base and survey:
        check_pins(survey, contents, inputs)  # now with the table's place too
        notes = [f"{name} at {installed.path}" for name, installed in survey.packages.items()]
        notes += [f"not confirmed: the base does not say which {name} commit it holds" for name in unconfirmed]
        notes += [first_start_line(StaleBuilds(list(survey.stale_modules), []).names)] if survey.stale_modules else []
        if manifest.source_packages:
            notes.append("source_build.packages are only for --method source; a layer installs python.packages")
        build.add("base", "warning" if unconfirmed else "ok", f"{manifest.base} ({base.digest[:19]})", *notes)
    else:
        how = "as the lock records them" if survey else "at the official image's paths, unchecked"
        build.add(
            "base",
            "not-run" if options.layer_only else "missing",
            f"{manifest.base} is not under this layer",
            f"files are placed {how}",
        )

    if base:
        inherited = faking_variables({**base.environment, **manifest.env})
        refuse_switches(inherited, f"the base {manifest.base}", hint='set it to "0" under [env], or use another base')
    build.kind = "layer-only" if base is None else "partial" if build.missing else "complete"
    build.facts["base"] = {"image": manifest.base, "digest": base.digest} if base else None
    commits: dict[str, str | None] = {name: tree.tree.commit for name, tree in patched.items() if tree.tree.commit}
    commits |= stages.pinned_commits(inputs)
    missing = sorted({entry.what for entry in build.missing} | (set() if base else {"the base image"}))
    labels = stages.labels_of(build, made_of, contents, commits, missing)
    labels |= label_of_records(foundation.records) if foundation and base else {}
    return assemble(base and made_of.below, contents, survey or assumed_survey(question), labels, manifest.env)
