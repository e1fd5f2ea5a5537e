"""What --good and --bad name: a manifest, a lock, an image or an upstream ref, each as a recipe."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from builder.bisect.candidates.built_images import recipe_of
from builder.image.labels import KIND_LABEL
from builder.image.recorded import ImageRecord
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.recipe.lock import LockFile, fit_lock, read_lock
from builder.recipe.manifest import Pin
from builder.recipe.sources.fetch import exact_pin
from builder.recipe.sources.image_files import UPSTREAM_FILES
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.release_images import base_for
from builder.recipe.upstreams import UPSTREAMS
from builder.recipe.workspace import Workspace, find_workspace
from builder.support.context import Context
from builder.support.errors import BadInput

_LOCK_SUFFIX = ".lock.json"


@dataclass(frozen=True)
class End:
    inputs: Inputs
    made_for: Inputs  # what its patches apply to
    is_ref: bool = False
    fixed_as: str | None = None  # for a ref that may move: what it stands for now


class EndReader:
    """`recipe` opens the workspace's own, which supplies whatever an end does not say."""

    def __init__(self, recipe: Callable[[], Inputs], workspace: Workspace, context: Context) -> None:
        self._recipe = recipe
        self._workspace = workspace
        self._context = context

    def read(self, good: str, bad: str) -> tuple[End, End]:
        images = [self._image(text) for text in (good, bad)]
        first, second = (
            self._from_image(image, other) if image else self._from_text(text)
            for text, image, other in zip((good, bad), images, reversed(images), strict=True)
        )
        if first.inputs.manifest.gpu != second.inputs.manifest.gpu:
            raise BadInput(f"{good} and {bad} are for different GPUs", hint="choose ends for one GPU")
        return first, second

    def _image(self, text: str) -> ImageRecord | None:
        """No git ref holds a colon, and every image with a tag or digest does."""
        if ":" not in text or text.partition(":")[0] in UPSTREAMS or os.path.exists(text):
            return None
        reference = parse_reference(text.removeprefix("image:"))
        return ImageRecord(open_image(reference, self._context, UPSTREAM_FILES), str(reference))

    def _from_image(self, recorded: ImageRecord, other: ImageRecord | None) -> End:
        own = self._recipe()
        if KIND_LABEL in recorded.image.labels:
            inputs = recipe_of(recorded, other, own)
            return End(inputs, inputs)
        return End(own.varied(*map(Pin.in_base, own.manifest.pins.values()), base=recorded.name), own)

    def _from_text(self, text: str) -> End:
        if text.lower().endswith(".json"):
            return self._from_lock(Path(os.path.abspath(text)))
        names = {path.stem for path in self._workspace.manifest_paths()}
        if text.lower().endswith(".toml") or text in names:
            return self._from_manifest(text)
        prefix, _, rest = text.partition(":")
        name, ref = (prefix, rest) if prefix in UPSTREAMS and rest else ("sglang", text)
        return self._from_ref(name, ref)

    def _from_manifest(self, text: str) -> End:
        """A manifest in another workspace comes with that workspace's patches."""
        around = find_workspace(None, text)
        is_inside = os.path.isfile(text) and Path(os.path.abspath(text)).is_relative_to(around.root)
        workspace = around if is_inside and not around.is_read_only else self._workspace
        manifest = workspace.load(text)
        inputs = Inputs(manifest, LockFile(manifest, workspace, self._context.cache).current(), self._context)
        return End(inputs, inputs)

    def _from_lock(self, path: Path) -> End:
        """A lock holds the pins and the base. The rest is from the manifest beside it, or else the workspace's."""
        lock = read_lock(path)
        beside = path.with_name(path.name.removesuffix(_LOCK_SUFFIX) + ".toml")
        own = self._from_manifest(str(beside)).inputs if beside.is_file() else self._recipe()
        pins = {
            name: Pin(
                pin.upstream, pin.git, source.asked.get("commit"), source.asked.get("ref"), source.asked.get("release")
            )
            if (source := lock.sources.get(name))
            else pin.in_base()
            if pin.is_remote
            else pin
            for name, pin in own.manifest.pins.items()
        }
        if "base" not in lock.images:
            raise BadInput(f"{path} locks no base", hint="name a lock that `dayzero lock` wrote")
        base = lock.images["base"].image
        if base.startswith(("oci:", "docker-archive:")):
            base = str(parse_reference(base, own.manifest.path.parent))
        manifest = replace(own.manifest, pins=pins, base=base)
        return End(Inputs(manifest, fit_lock(manifest, [lock]), self._context), own)

    def _from_ref(self, name: str, ref: str) -> End:
        own = self._recipe()
        pin = own.manifest.pins[name]
        if pin.path and (pin.path / ".git").exists():
            pin = Pin(pin.upstream, str(pin.path))
        pin = exact_pin(pin, ref, self._context)
        base = base_for(own.manifest, pin, []) if name == "sglang" else None
        fixed = None if pin.version else pin.release or pin.commit
        return End(own.varied(pin, base=base), own, True, fixed and f"{name}:{fixed}")
