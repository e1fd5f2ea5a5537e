"""The source method: the patched upstreams compiled on a ROCm base, by an engine or by buildah."""

from collections.abc import Iterator
from pathlib import Path

from builder.image.build import stages
from builder.image.build.results import Build, BuildOptions
from builder.image.build.table_stage import bake_tables
from builder.image.contents.kind import BuildInputs, items_of
from builder.image.layer_files import ContentItem, survey_query_for
from builder.image.lower_layers import hashes_for_a_label, label_of_records
from builder.image.secret_check import NamedFile, files_in_items, refuse_secrets
from builder.image.source_context import ExtraContents, write_context
from builder.image.survey import assumed_survey
from builder.oci.engine.buildah import Buildah
from builder.oci.engine.client import Engine
from builder.oci.layout import write_layout
from builder.oci.reference import LocalReference
from builder.oci.stores import open_image
from builder.patches.patched_tree import PatchedTree
from builder.recipe.constraints import Constraints, constraints_for, constraints_path
from builder.recipe.kernels_section import bakes_kernels
from builder.recipe.python_section import requirement_of
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.plain_files import files_of
from builder.runners.engine_site import into_engine
from builder.support.errors import BadInput, Unavailable
from builder.support.files import MB, read_limited
from builder.support.progress import Progress
from builder.tables.facts import flydsl_names


def choose_builder(options: BuildOptions, progress: Progress) -> Engine | Buildah:
    if options.engine == "buildah":
        return Buildah(progress)
    try:
        return Engine()
    except Unavailable as no_engine:
        if options.engine == "docker" or options.load:
            raise
        try:
            buildah = Buildah(progress)
        except Unavailable as no_buildah:
            raise Unavailable(
                "--method source needs Docker, Podman or buildah",
                details=[no_engine.message, no_buildah.message],
                hint="install one of them; the default layer method needs none",
            ) from no_engine
        progress.say(f"{no_engine.message}; using buildah")
        return buildah


def patch_for_source(inputs: Inputs, build: Build) -> dict[str, PatchedTree]:
    manifest = inputs.manifest
    if manifest.source_base is None:
        raise BadInput(
            f"{manifest.path}: source_build.base is missing",
            hint="name a ROCm base image there, or pass --base",
        )
    if bakes_kernels(manifest.sections):
        raise BadInput(
            f"{manifest.path}: --method source cannot hold [kernels]",
            details=["kernels are made for one image, and no two source builds are the same"],
            hint="build with `ahead_of_time = []` and no `captured` there",
        )
    patched = {}
    for name in manifest.pins:
        tree = stages.patch_upstream(inputs, name, build, whole=True)
        if tree is None or tree.tree.package_only:
            raise BadInput(
                f"--method source needs the whole {name} repository",
                hint=f"pin {name} by commit, ref or checkout",
            )
        patched[name] = tree
    return patched | stages.patch_packages(inputs, build, partial=False)


def build_from_source(
    inputs: Inputs,
    options: BuildOptions,
    build: Build,
    patched: dict[str, PatchedTree],
    builder: Engine | Buildah,
    dockerfile: Path,
) -> None:
    manifest = inputs.manifest
    context = inputs.context
    tables = stages.load_tables(inputs, build, options.partial)
    names = flydsl_names(loaded.table for loaded in tables)
    build_inputs = BuildInputs(inputs, patched, tables)
    build_inputs = build_inputs._replace(
        baked=bake_tables(build_inputs, build, None, has_every_input=not build.missing)
    )
    contents = [*items_of(build_inputs, after_the_survey=False), *items_of(build_inputs, after_the_survey=True)]

    base = inputs.image("source_base")
    build.add("base", "ok", f"{manifest.source_base} ({base.digest[:19]})")
    build.facts["base"] = {"image": manifest.source_base, "digest": base.digest}
    constraints = _constraints(inputs, dockerfile, build)
    build.kind = "partial" if build.missing else "complete"
    missing = [entry.what for entry in build.missing]
    labels = stages.labels_of(build, build_inputs, contents, stages.pinned_commits(inputs), missing)
    extras = _extras(inputs, patched, dockerfile, build)
    refuse_secrets(_unpublished_files(contents, patched, dockerfile, inputs), inputs)
    labels |= label_of_records(build.facts.get("contents", {}))
    # The trees carry no git history for setuptools_scm to read a version from.
    arguments = {"GPU_ARCH": manifest.gpu} | {
        f"{name.upper()}_VERSION": tree.tree.version or f"0.0.0+g{(tree.tree.commit or 'local')[:9]}"
        for name, tree in patched.items()
        if name in manifest.pins
    }
    with context.cache.scratch() as scratch:
        survey = assumed_survey(survey_query_for(contents, manifest, names))
        with context.progress.task("writing the build context"):
            write_context(
                scratch / "context",
                dockerfile,
                contents,
                survey,
                packages=manifest.source_packages,
                env=stages.variables_of(build, patched["sglang"], base),
                labels=labels,
                constraints=constraints,
                extras=extras,
            )
        if isinstance(builder, Buildah):
            _with_buildah(builder, inputs, options, build, scratch, arguments)
        else:
            _with_engine(builder, inputs, options, build, scratch, arguments)


def _unpublished_files(
    contents: list[ContentItem], patched: dict[str, PatchedTree], dockerfile: Path, inputs: Inputs
) -> Iterator[NamedFile]:
    """A source build copies whole repositories."""
    yield from files_in_items(contents)
    yield str(dockerfile), read_limited(dockerfile, MB)
    for name, pin in inputs.manifest.pins.items():
        if not pin.is_upstreams_own:
            tree = patched[name].tree
            for path in tree.paths(package_only=False):
                if state := tree.read(path):
                    yield f"{name}/{path}", state.data


def _extras(inputs: Inputs, patched: dict[str, PatchedTree], dockerfile: Path, build: Build) -> ExtraContents:
    """The lock's packages are resolved for the layer's base, so here pip takes their versions and resolves the rest."""
    locked = inputs.lock.python
    files = files_of(inputs.manifest)
    records: dict[str, dict[str, object]] = {}
    lines = [str(requirement_of(line, inputs.manifest.path)) for line in locked.asked] if locked else []
    if locked and locked.base:
        by_version = (line for line in lines if " @ " not in line)
        lines = list(dict.fromkeys([*(wheel.line for wheel in locked.wheels), *by_version]))
    if lines:
        records["python"] = {"asked": lines}
        if locked and locked.base:
            build.add("packages", "ok", f"pip installs {', '.join(lines)}, checked against the lock")
        else:
            build.add("packages", "warning", f"not pinned: {', '.join(lines)}", "to pin them, run: dayzero lock")
    if files:
        records["files"] = {"files": hashes_for_a_label(files)}
    if (records or patched.keys() - inputs.manifest.pins.keys()) and b"COPY extras" not in read_limited(dockerfile, MB):
        raise BadInput(
            f"{dockerfile} does not install the recipe's packages, files and patches to packages",
            hint="delete it, so that dayzero's own is used, or merge that one into it",
        )
    if records:
        build.facts["contents"] = records
    from_an_index = [wheel for wheel in locked.wheels if not wheel.commit] if locked else []
    return ExtraContents(lines, files, {f"{wheel.name}=={wheel.version}": wheel.sha256 for wheel in from_an_index})


def _constraints(inputs: Inputs, dockerfile: Path, build: Build) -> Constraints:
    constraints = constraints_for(inputs.manifest, stages.pinned_commits(inputs))
    if b"COPY constraints.txt" not in read_limited(dockerfile, MB):
        advice = "delete it, so that dayzero's own is used, or merge that one into it"
        build.add("packages", "warning", f"not pinned: {dockerfile} does not read the constraints", advice)
    elif constraints.hashes and b"steps.py pip-install" not in read_limited(dockerfile, MB):
        raise BadInput(
            f"{dockerfile} does not check the hashes in {constraints.path}",
            hint="delete it, so that dayzero's own is used, or merge that one into it",
        )
    elif constraints.why_none:
        advice = f"to pin them, save the image's /dayzero/constraints.txt as {constraints_path(inputs.manifest.path)}"
        inputs.context.progress.say(f"warning: {constraints.why_none}, so pip takes today's packages")
        build.add("packages", "warning", f"not pinned: {constraints.why_none}", advice)
    elif not constraints.hashes:
        advice = f"to add them, save the image's /dayzero/constraints.txt as {constraints.path}"
        build.add(
            "packages", "warning", f"{len(constraints.pins)} pinned by {constraints.path}, with no hashes", advice
        )
    else:
        build.add("packages", "ok", f"{len(constraints.pins)} pinned by {constraints.path}")
    return constraints


def _keep_layout(exported: LocalReference, out: Path, inputs: Inputs, build: Build) -> None:
    build.image = open_image(exported, inputs.context)
    write_layout(build.image, out, build.tag, inputs.context.progress)
    build.digest = build.image.digest
    build.layout = out


def _with_buildah(
    buildah: Buildah,
    inputs: Inputs,
    options: BuildOptions,
    build: Build,
    scratch: Path,
    arguments: dict[str, str],
) -> None:
    build.facts["image_id"] = buildah.build(
        scratch / "context", build.engine_name, inputs.reference("source_base"), arguments
    )
    build.add("image", "ok", f"{build.engine_name}, in buildah's storage")
    if options.out:
        exported = LocalReference("oci", scratch / "layout")
        buildah.push(build.engine_name, exported, scratch)
        _keep_layout(exported, options.out, inputs, build)
    if options.push:
        target = build.push_target(options.push.reference)
        build.digest = buildah.push(build.engine_name, target, scratch)
        build.pushed = str(target)


def _with_engine(
    engine: Engine,
    inputs: Inputs,
    options: BuildOptions,
    build: Build,
    scratch: Path,
    arguments: dict[str, str],
) -> None:
    progress = inputs.context.progress
    base_name = into_engine(
        engine, inputs.image("source_base"), str(inputs.reference("source_base")), inputs.manifest.name, inputs.context
    )
    build.facts["image_id"] = engine.build(
        scratch / "context", build.engine_name, {**arguments, "BASE": base_name}, progress
    )
    build.loaded = build.engine_name
    build.add("image", "ok", f"{build.engine_name}, in the engine at {engine.host}")
    if options.out:
        engine.save(build.engine_name, scratch / "image.tar", progress)
        _keep_layout(LocalReference("docker-archive", scratch / "image.tar"), options.out, inputs, build)
    if options.push:
        target = build.push_target(options.push.reference)
        build.digest = engine.push(build.engine_name, target, progress)
        build.pushed = str(target)
