"""The stages of a build in their order, for either method."""

from collections.abc import Mapping
from pathlib import Path

from builder.image.build.dry_run import dry_run_profiles
from builder.image.build.layer_method import build_layer, patch_for_layer
from builder.image.build.results import Build, BuildOptions, Push, save_record
from builder.image.build.stages import run_proofs
from builder.image.labels import tag_for
from builder.image.requirements.record import check_accepted_kinds
from builder.image.secret_check import refuse_secrets
from builder.oci.layout import check_output_folder, write_layout
from builder.oci.model import Image
from builder.patches.patched_tree import PatchedTree
from builder.proofs.gpu_checks import own_checks_of
from builder.recipe.manifest import refuse_in_recipe
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.plain_files import files_of, sources_of
from builder.recipe.workspace import Workspace
from builder.support.context import Context
from builder.support.errors import BadInput, Unavailable
from builder.support.files import hex_of, human_size


def build_image(inputs: Inputs, workspace: Workspace, options: BuildOptions) -> Build:
    """Build, deliver and record an image. What was resolved on the way is left in `inputs.lock`."""
    _check_options(options)
    check_accepted_kinds(inputs.manifest)
    refuse_in_recipe(inputs.manifest)
    own_checks_of(inputs.manifest)  # a broken one is told before anything is fetched
    files = files_of(inputs.manifest)
    sources = sources_of(inputs.manifest)
    refuse_secrets(((str(sources[place]), state.data) for place, state in files.items()), inputs)
    build = Build(inputs.manifest, options.method)
    if options.method == "source":
        from builder.image.build import source_method

        builder = source_method.choose_builder(options, inputs.context.progress)
        if options.push:
            _check_tag_before_compiling(options.push, build, inputs.context)
        patched = source_method.patch_for_source(inputs, build)
        _check(inputs, patched, build, options)
        source_method.build_from_source(
            inputs, options, build, patched, builder, workspace.dockerfile("source.Dockerfile")
        )
    else:
        patched = patch_for_layer(inputs, build, options.partial, options.layer_only)
        _check(inputs, patched, build, options)
        _deliver(build_layer(inputs, options, build, patched), inputs, options, build)
    save_record(build, inputs.context.cache)
    return build


def _check(inputs: Inputs, patched: Mapping[str, PatchedTree], build: Build, options: BuildOptions) -> None:
    run_proofs(inputs, patched, build, options.proofs)
    if options.dry_run is not None:
        dry_run_profiles(inputs, patched.get("sglang"), build, options.dry_run)


def _check_options(options: BuildOptions) -> None:
    if options.method == "source" and options.layer_only:
        raise BadInput("--layer-only belongs to the layer method", hint="leave out --method source")
    if options.load and options.engine == "buildah":
        raise BadInput("--load needs Docker or Podman", hint="leave out --engine buildah")
    if options.push and options.push.reference.digest:
        raise BadInput("--push names a digest", hint="name a repository and a tag")
    if options.out:
        check_output_folder(options.out)


def _check_tag_before_compiling(push: Push, build: Build, context: Context) -> None:
    target = build.push_target(push.reference)
    try:
        push.guard(target, None, context)
    except Unavailable as error:  # the engine does the push, and may reach what we cannot
        context.progress.say(f"warning: cannot tell whether {target} is a release: {error.message}")
        build.add("tag", "not-run", f"{target} may have named a release", error.message)


def _deliver(image: Image, inputs: Inputs, options: BuildOptions, build: Build) -> None:
    context = inputs.context
    build.image = image
    build.digest = image.digest
    has_base = build.kind != "layer-only"
    base_at = str(inputs.reference()) if has_base and not options.out else None
    layout: Path = options.out or context.cache.new_entry("images", hex_of(image.digest))
    # A finished build takes the place of the partial one that it completes, and the other way round.
    stem = build.tag.removesuffix(f"-{build.kind}")
    siblings = tuple(tag_for(stem, kind) for kind in ("complete", "partial", "layer-only"))
    write_layout(image, layout, build.tag, context.progress, base_at=base_at, replaces=siblings)
    build.layout = layout
    notes = [
        f"oci:{layout}",
        *(["it refers to the base's layers; --out DIR writes a complete layout"] if base_at else []),
    ]
    build.add("image", "ok", f"{build.tag}, a layer of {human_size(image.layers[-1].size)}", *notes)

    if options.push:
        from builder.oci.push import Pusher, mount_source

        target = build.push_target(options.push.reference)
        pusher = Pusher(target, context, mount_source(image, target))
        options.push.guard(target, image.digest, context)
        transfers = pusher.push(image, target.selector)
        build.pushed = str(target)
        sent = sum(transfer.descriptor.size for transfer in transfers if transfer.action == "upload")
        build.add("push", "ok", f"{target}, {human_size(sent)} sent")
    if options.load:
        from builder.oci.engine.client import Engine

        base_ids = [inputs.image().config_descriptor.digest, inputs.image().digest] if has_base else []
        in_base = len(inputs.image().layers) if has_base else 0
        earlier = [build.engine_name] if len(image.layers) > in_base + 1 else []  # it has our lower layers
        reused = Engine().load(image, build.engine_name, context.progress, [*earlier, *base_ids])
        build.loaded = build.engine_name
        build.add("load", "ok", f"{build.engine_name}, reusing {min(reused, in_base)} of the base's {in_base} layers")
