"""The layer method: one deterministic layer on a base, with no daemon and no root."""

from dataclasses import replace

from builder.build import stages
from builder.build.results import Build, BuildOptions
from builder.contents.kind import Ingredients, items_of
from builder.image.assembly import assemble
from builder.image.layer_files import question_for, swaps_in
from builder.image.safety import check_base, refuse_compiled_changes, refuse_own_image_as_base
from builder.image.survey import Question, Survey, assumed_survey, survey_base
from builder.oci.model import Image, hex_of
from builder.patching.patched_tree import PatchedTree
from builder.sources.inputs import Inputs
from builder.tables.facts import flydsl_names


def patch_for_layer(inputs: Inputs, build: Build, partial: bool) -> dict[str, PatchedTree]:
    patched = {}
    for name in inputs.manifest.pins:
        with stages.optional(build, f"the source of {name}", partial and name != "sglang"):
            if tree := stages.patch_upstream(inputs, name, build):
                refuse_compiled_changes(tree)
                patched[name] = tree
    return patched


def locked_survey(inputs: Inputs, question: Question) -> Survey | None:
    stored = inputs.lock.images["base"].survey
    survey = Survey.from_json(stored) if stored else None
    return survey if survey and survey.question == question.key else None


def survey_of(inputs: Inputs, question: Question) -> Survey:
    base, name = inputs.image(), inputs.manifest.base
    refuse_own_image_as_base(base, name)
    return locked_survey(inputs, question) or survey_base(base, name, question, inputs.context)


def record_survey(inputs: Inputs, survey: Survey) -> None:
    inputs.lock = inputs.lock.with_image("base", replace(inputs.lock.images["base"], survey=survey.to_json()))


def build_layer(inputs: Inputs, options: BuildOptions, build: Build, patched: dict[str, PatchedTree]) -> Image:
    manifest = inputs.manifest
    tables = stages.load_tables(inputs, build, options.partial)
    names = flydsl_names(loaded.table for loaded in tables)
    made_of = Ingredients(inputs, patched, tables)
    contents = items_of(made_of, after_the_survey=False)
    question = question_for(contents, manifest, names if tables else None)
    has_every_input = not build.missing

    base, survey = None, locked_survey(inputs, question)
    if not options.layer_only:
        with stages.optional(build, "the base image", options.partial):
            stages.resolve_moving_refs(inputs)
            survey = survey_of(inputs, question)
            base = inputs.image()
            inputs.context.cache.add_blob(
                hex_of(base.digest), [base.manifest_bytes], manifest.base
            )  # for the provenance
    commits = stages.pinned_commits(inputs)
    if survey:
        unconfirmed = check_base(survey, manifest.base, swaps_in(contents), manifest.pins, commits)
        if has_every_input:
            record_survey(inputs, survey)

    baked = stages.table_stage(inputs, build, tables, patched.get("aiter"), survey, has_every_input)
    made_of = made_of._replace(baked=baked)
    contents += items_of(made_of, after_the_survey=True)

    if base and survey:
        check_base(survey, manifest.base, swaps_in(contents), manifest.pins, commits)  # now with the table's place too
        notes = [f"{name} at {installed.path}" for name, installed in survey.packages.items()]
        notes += [f"not confirmed: the base does not say which {name} commit it holds" for name in unconfirmed]
        build.add("base", "warning" if unconfirmed else "ok", f"{manifest.base} ({base.digest[:19]})", *notes)
    else:
        how = "as the lock records them" if survey else "at the official image's paths, unchecked"
        build.add(
            "base",
            "not-run" if options.layer_only else "missing",
            f"{manifest.base} is not under this layer",
            f"files are placed {how}",
        )

    build.kind = "layer-only" if base is None else "partial" if build.missing else "complete"
    build.facts["base"] = {"image": manifest.base, "digest": base.digest} if base else None
    commits = {name: tree.tree.commit for name, tree in patched.items() if tree.tree.commit} | commits
    missing = sorted({entry.what for entry in build.missing} | (set() if base else {"the base image"}))
    labels = stages.labels_of(build, made_of, contents, commits, missing)
    return assemble(base, contents, survey or assumed_survey(question), labels, manifest.env)
