"""The recipe of an image that dayzero built, from what the image records."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from builder.image.build_records import record_of
from builder.image.contents.image_recipe import recipe_in, sound_record
from builder.image.labels import BASE_DIGEST_LABEL
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.oci.layout import write_layout
from builder.oci.model import Image, manifest_for
from builder.oci.reference import RegistryReference, parse_reference
from builder.oci.stores import open_image
from builder.recipe.manifest import Pin
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.installed import image_tree
from builder.support.context import Context
from builder.support.errors import BadInput, Unavailable
from builder.support.files import canonical_json, hex_of
from builder.tables.kinds import KINDS


def recipe_of(recorded: ImageRecord, other: ImageRecord | None, own: Inputs) -> Inputs:
    """`other` is the other end, if that is an image too. `own` supplies what no image records."""
    if not recorded.has_layer or recorded.label("kind") == "layer-only":
        raise BadInput(
            f"{recorded.name} is a source build or has no base, so it cannot be taken apart",
            hint="name the manifest that it was built from",
        )
    folder = own.context.cache.new_entry("images", f"recipe-{hex_of(recorded.image.digest)}")
    manifest = replace(own.manifest, sections={}, overlays=frozenset())
    with sound_record(recorded):
        for kind, record in recipe_in(recorded):
            manifest = kind.restore(record, manifest, folder)
    base, base_env = _base(recorded, other, own.context)
    requirements = requirements_of(recorded)
    stated = own.manifest if requirements.is_derived else requirements
    return own.with_manifest(
        replace(
            manifest,
            smoke_skip=stated.smoke_skip,
            limits=stated.limits,
            accept=stated.accept,
            name=recorded.label("manifest") or own.manifest.name,
            model=str(recorded.label("model")),
            gpu=str(recorded.label("gpu")),
            pins={name: _pin(recorded, pin, own.context) for name, pin in own.manifest.pins.items()},
            base=base,
            env={name: value for name, value in _environment(recorded).items() if base_env.get(name) != value},
        )
    )


def _pin(recorded: ImageRecord, own: Pin, context: Context) -> Pin:
    pin = recorded.pin(own)
    name = own.upstream.name
    if recorded.label(f"{name}.from") and f"{name}-overlay" in recorded.lower_layers:  # only the image has it now
        told = {package: held.path for package, held in recorded.survey.packages.items()}
        below = recorded.below_top_layer()
        return Pin(
            own.upstream, pin.git, path=image_tree(own.upstream, below, recorded.name, told, context).package_folder
        )
    return pin.in_base() if recorded.label(f"{own.upstream.name}.from") or not (pin.commit or pin.release) else pin


def _environment(recorded: ImageRecord) -> dict[str, str]:
    """Without the entries for our tables, which a build adds by itself."""
    env = recorded.image.environment
    for kind in KINDS.values():
        if listed := env.get(kind.variable):
            env[kind.variable] = ":".join(path for path in listed.split(":") if not path.endswith(kind.baked_name))
    return env


def _base(recorded: ImageRecord, other: ImageRecord | None, context: Context) -> tuple[str, dict[str, str]]:
    """A reference to the base, and its environment. Only by its own name can the tags around it be found."""
    digest = recorded.image.labels.get(BASE_DIGEST_LABEL)
    record = record_of(recorded.image.digest, context.cache) or {}
    if name := (record.get("base") or {}).get("image"):
        reference = parse_reference(name)
        reference = replace(reference, digest=digest) if isinstance(reference, RegistryReference) else reference
        with suppress(Unavailable):
            if (image := open_image(reference, context)).digest == digest:
                return str(reference), image.environment
    context.progress.say(f"the name of the base of {recorded.name} is not known here; using the layers under ours")
    env = _environment(recorded)
    twin = recorded
    if other and other.image.labels.get(BASE_DIGEST_LABEL) == digest:  # then what differs is the recipes' doing
        env = {name: value for name, value in env.items() if _environment(other).get(name) == value}
        twin = min(recorded, other, key=lambda each: each.image.digest)
    return _without_our_layer(twin, env, context), env


def _without_our_layer(recorded: ImageRecord, env: Mapping[str, str], context: Context) -> str:
    image = recorded.image
    config = json.loads(image.config_bytes)
    ours_from = -1 - len(recorded.lower_layers)
    del config["rootfs"]["diff_ids"][ours_from:]
    config["history"] = (config.get("history") or [])[:ours_from]
    config["config"]["Env"] = [f"{name}={value}" for name, value in env.items()]
    ours = ("dayzero.", BASE_DIGEST_LABEL)
    config["config"]["Labels"] = {name: value for name, value in image.labels.items() if not name.startswith(ours)}
    data = canonical_json(config)
    base = Image(manifest_for(image.family, data, image.manifest["layers"][:ours_from]), data, image.store)
    layout = context.cache.new_entry("images", hex_of(base.digest))
    write_layout(base, layout, "base", context.progress, base_at=recorded.name)
    return f"oci:{layout}"
