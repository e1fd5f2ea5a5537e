"""The layer method: deterministic layers on a base, with no daemon and no root."""

from dataclasses import replace

from builder.image.aiter_modules import StaleBuilds, first_start_line
from builder.image.assembly import assemble
from builder.image.build import stages
from builder.image.build.lower_layers import LowerLayers, build_lower_layers, wanted_layers, with_layer_of
from builder.image.build.results import Build, BuildOptions, Missing
from builder.image.build.table_stage import bake_tables
from builder.image.contents.kind import BuildInputs, items_of
from builder.image.labels import labels_of_kind
from builder.image.layer_files import ContentItem, survey_query_for, swaps_in
from builder.image.lower_layers import label_of_records
from builder.image.safety import check_base, refuse_compiled_changes, refuse_own_image_as_base
from builder.image.secret_check import files_in_items, refuse_secrets
from builder.image.survey import Survey, SurveyQuery, assumed_survey, survey_base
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


def locked_survey(inputs: Inputs, query: SurveyQuery) -> Survey | None:
    stored = inputs.lock.images["base"].survey
    survey = Survey.from_json(stored) if stored else None
    return survey if survey and survey.answers(query) else None


def lower_layers_of(inputs: Inputs, build: Build) -> LowerLayers:
    refuse_own_image_as_base(inputs.image(), inputs.manifest.base)
    return build_lower_layers(inputs, build)


def survey_query_on(below: Image | None, contents: list[ContentItem], build_inputs: BuildInputs) -> SurveyQuery:
    names = flydsl_names(loaded.table for loaded in build_inputs.tables) if build_inputs.tables else None
    lower = below.diff_ids[len(build_inputs.inputs.image().layers) :] if below else ()
    manifest = build_inputs.inputs.manifest
    sglang = build_inputs.patched["sglang"]
    query = survey_query_for(contents, manifest, names)
    files = tuple(sorted({*query.files, *paths_for(build_inputs.tables, sglang)}))
    return replace(
        query, files=files, lower_layers=tuple(lower), tables=set_query_for(manifest, build_inputs.tables, sglang)
    )


def survey_of(inputs: Inputs, query: SurveyQuery, below: Image | None = None) -> Survey:
    """`below` is the base with our lower layers, if there are any."""
    base = inputs.image()
    name = inputs.manifest.base
    refuse_own_image_as_base(base, name)
    return locked_survey(inputs, query) or survey_base(below or base, name, query, inputs.context)


def check_pins(survey: Survey, contents: list[ContentItem], inputs: Inputs) -> list[str]:
    manifest = inputs.manifest
    pins = {name: pin for name, pin in manifest.pins.items() if not manifest.is_overlaid(name)}
    return check_base(survey, manifest.base, swaps_in(contents), pins, stages.pinned_commits(inputs))


def _refuse_what_needs_the_base(manifest: Manifest, query: SurveyQuery) -> None:
    """A folder source is only reported as missing, since the recipe did not ask for its overlay."""
    asked = replace(manifest, pins={name: replace(pin, path=None) for name, pin in manifest.pins.items()})
    needing = [f"the layer of {kind.name}" for kind in wanted_layers(asked)]
    if query.stale_modules:
        needing.append("patches to aiter's kernels")
    if needing:
        raise BadInput(
            f"--layer-only cannot hold {needing[0]}",
            details=[
                "to add or replace files in an image, a build must see what the base has at those paths: "
                "its folders, its symlinks, and the old files to remove"
            ],
            hint="leave out --layer-only; if the base is already pulled, --base docker-daemon:NAME needs no download",
        )


def record_survey(inputs: Inputs, survey: Survey) -> None:
    inputs.lock = inputs.lock.with_image("base", replace(inputs.lock.images["base"], survey=survey.to_json()))


def _lower_layers_in_reach(inputs: Inputs, options: BuildOptions, build: Build) -> LowerLayers | None:
    if options.layer_only:
        return None
    has_base = False
    with stages.optional(build, "the base image", options.partial):
        stages.resolve_moving_refs(inputs)
        inputs.image()
        has_base = True
    if has_base:
        with stages.optional(build, "the layers of packages, overlays and files", options.partial):
            return lower_layers_of(inputs, build)
    return None


def _base_and_survey(
    inputs: Inputs, query: SurveyQuery, lower: LowerLayers | None, options: BuildOptions, build: Build
) -> tuple[Image | None, Survey | None]:
    """Without the base, the lock may still hold its survey."""
    if lower:
        with stages.optional(build, "the base image", options.partial):
            survey = survey_of(inputs, query, lower.image)
            base = inputs.image()
            for document in (base.manifest_bytes, base.config_bytes):  # for the provenance
                inputs.context.cache.add_blob(sha256(document), [document], inputs.manifest.base)
            return base, survey
    for kind in wanted_layers(inputs.manifest):
        build.missing.append(
            Missing(f"the layer of {kind.name}", "its files go among the base's, so the base must be in reach")
        )
    return None, locked_survey(inputs, query)


def _report_base(build: Build, base: Image, survey: Survey, unconfirmed: list[str]) -> None:
    manifest = build.manifest
    inherited = faking_variables({**base.environment, **manifest.env})
    refuse_switches(inherited, f"the base {manifest.base}", hint='set it to "0" under [env], or use another base')
    details = [f"not confirmed: the base does not say which {name} commit it holds" for name in unconfirmed]
    if survey.stale_modules:
        details.append(first_start_line(StaleBuilds(list(survey.stale_modules), []).names))
    if manifest.source_packages:
        details.append("source_build.packages are only for --method source; a layer installs python.packages")
    places = [f"{name} at {installed.path}" for name, installed in survey.packages.items()]
    summary = f"{manifest.base} ({base.digest[:19]})"
    build.add("base", "warning" if unconfirmed else "ok", summary, *details, routine=places)
    build.kind = "partial" if build.missing else "complete"
    build.facts["base"] = {"image": manifest.base, "digest": base.digest}


def _report_no_base(build: Build, survey: Survey | None, options: BuildOptions) -> None:
    how = "as the lock records them" if survey else "at the official image's paths, unchecked"
    summary = f"{build.manifest.base} is not under this layer"
    build.add("base", "not-run" if options.layer_only else "missing", summary, f"files are placed {how}")
    build.kind = "layer-only"
    build.facts["base"] = None


def _labels(build: Build, build_inputs: BuildInputs, contents: list[ContentItem]) -> dict[str, str]:
    commits: dict[str, str | None] = {
        name: patched.tree.commit for name, patched in build_inputs.patched.items() if patched.tree.commit
    }
    commits |= stages.pinned_commits(build_inputs.inputs)
    missing = {entry.what for entry in build.missing}
    if build.kind == "layer-only":
        missing.add("the base image")
    return stages.labels_of(build, build_inputs, contents, commits, sorted(missing))


def build_layer(inputs: Inputs, options: BuildOptions, build: Build, patched: dict[str, PatchedTree]) -> Image:
    manifest = inputs.manifest
    tables = stages.load_tables(inputs, build, options.partial)
    has_every_input = not build.missing
    lower = _lower_layers_in_reach(inputs, options, build)
    build_inputs = BuildInputs(inputs, patched, tables, below=lower.image if lower else None)
    contents = items_of(build_inputs, after_the_survey=False)
    query = survey_query_on(build_inputs.below, contents, build_inputs)
    if options.layer_only:
        _refuse_what_needs_the_base(manifest, query)

    base, survey = _base_and_survey(inputs, query, lower, options, build)
    if survey:
        check_pins(survey, contents, inputs)
        if has_every_input:
            record_survey(inputs, survey)
    build_inputs = build_inputs._replace(
        baked=bake_tables(build_inputs, build, survey, has_every_input=has_every_input)
    )
    contents += items_of(build_inputs, after_the_survey=True)
    refuse_secrets(files_in_items(contents), inputs)

    env = stages.variables_of(build, patched["sglang"], base)
    if not (base and survey and lower):
        _report_no_base(build, survey, options)
        labels = _labels(build, build_inputs, contents)
        return assemble(None, contents, survey or assumed_survey(query), labels, env)
    _report_base(build, base, survey, check_pins(survey, contents, inputs))  # now with the tables' places too
    labels = _labels(build, build_inputs, contents)
    image = assemble(lower.image, contents, survey, labels | label_of_records(lower.records), env)
    for kind in wanted_layers(manifest):
        if kind.is_made_from_the_image:
            with stages.optional(build, f"the layer of {kind.name}", options.partial):
                lower = with_layer_of(kind, image, lower, inputs, build)
            if build.missing:
                build.kind = "partial"
                labels |= labels_of_kind(build.kind, sorted({entry.what for entry in build.missing}))
            image = assemble(lower.image, contents, survey, labels | label_of_records(lower.records), env)
    return image
