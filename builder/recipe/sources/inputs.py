"""Everything that one manifest names, fetched when first wanted, with the lock kept in step."""

from dataclasses import replace

from builder.oci.model import Image
from builder.oci.reference import Reference, RegistryReference, parse_reference
from builder.oci.stores import open_image
from builder.recipe.lock import Lock, LockedPackages, LockedWheel, fit_lock, wanted_images
from builder.recipe.manifest import Manifest, Pin
from builder.recipe.python_section import requirement_of
from builder.recipe.sources.base_python import require_python
from builder.recipe.sources.fetch import Way, fetch_remote
from builder.recipe.sources.image_files import UPSTREAM_FILES, ImageFilesystem
from builder.recipe.sources.installed import image_tree, package_tree
from builder.recipe.sources.tree import SourceTree, folder_tree
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed


class Inputs:
    def __init__(self, manifest: Manifest, lock: Lock, context: Context, way: Way = "auto") -> None:
        self.manifest = manifest
        self.lock = lock
        self.context = context
        self.way = way
        self._images: dict[str, Image] = {}

    def varied(self, *pins: Pin, base: str | None = None) -> "Inputs":
        """The same recipe with other pins or another base; lock entries that still fit are kept."""
        changed = {**self.manifest.pins, **{pin.upstream.name: pin for pin in pins}}
        return self.with_manifest(replace(self.manifest, pins=changed, base=base or self.manifest.base))

    def with_manifest(self, manifest: Manifest) -> "Inputs":
        return Inputs(manifest, fit_lock(manifest, [self.lock]), self.context, self.way)

    def reference(self, name: str = "base") -> Reference:
        """Where an image of the manifest is, by digest once that is known."""
        reference = parse_reference(wanted_images(self.manifest)[name])
        digest = self.lock.images[name].digest
        return reference.pinned(digest) if digest and isinstance(reference, RegistryReference) else reference

    def image(self, name: str = "base") -> Image:
        if name not in self._images:
            locked = self.lock.images[name]
            image = open_image(self.reference(name), self.context, UPSTREAM_FILES)
            if locked.digest and locked.digest != image.digest:
                raise CheckFailed(
                    f"{locked.image} is not the image that the lock pins",
                    details=[f"locked {locked.digest}", f"found  {image.digest}"],
                    hint="if the change is meant, run: dayzero lock",
                )
            self.lock = self.lock.with_image(name, replace(locked, digest=image.digest))
            self._images[name] = image
        return self._images[name]

    def wheels(self, *, afresh: bool = False) -> tuple[LockedWheel, ...]:
        """What python.packages comes to on this base."""
        if (locked := self.lock.python) is None:
            return ()
        if afresh or locked.base is None or locked.base != self.lock.images["base"].digest:
            from builder.recipe.sources.resolver import resolve

            manifest = self.manifest
            base = self.image()
            python = require_python(ImageFilesystem(base, self.context, whole=True), manifest.base)
            asked = [requirement_of(line, manifest.path) for line in locked.asked]
            wheels = resolve(
                asked,
                python,
                lambda name: bool(manifest.accept.reason_for_finding("replaces-rocm", name)),
                self.context,
            )
            self.lock = replace(self.lock, python=(locked := LockedPackages(locked.asked, base.digest, tuple(wheels))))
        return locked.wheels

    def package_tree(self, name: str) -> SourceTree | None:
        """An import package as the image will have it before our patches: from python.packages, or else the base's."""
        from builder.recipe.sources.package_wheels import tree_in_wheels

        if tree := tree_in_wheels(name, self.wheels(), self.context):
            return tree
        return package_tree(name, self.image(), self.manifest.base, self.manifest.patched_packages, self.context)

    def tree(self, name: str, *, whole: bool = False) -> SourceTree:
        """An upstream's source. `whole` asks for the full repository with its submodules."""
        if name not in self.manifest.pins:
            if (tree := self.package_tree(name)) is None:
                raise BadInput(
                    f"{self.manifest.base} has no package {name} in its site-packages",
                    hint="use the name that Python imports, or add the package to python.packages",
                )
            return tree
        pin = self.manifest.pins[name]
        if pin.path:
            tree = folder_tree(pin.upstream, pin.path)
        elif pin.from_base:
            tree = image_tree(pin.upstream, self.image(), self.manifest.base, self.manifest.package_paths, self.context)
        elif pin.image:
            tree = image_tree(pin.upstream, self.image(f"{name}_image"), pin.image, {}, self.context)
        else:
            # Only sglang's wheels are published for each release, so --source is about sglang.
            way: Way = "git" if whole else self.way if name == "sglang" else "auto"
            tree, locked = fetch_remote(pin, self.lock.sources[name], self.context, way, submodules=whole)
            self.lock = self.lock.with_source(name, locked)
        return replace(tree, version=pin.version) if pin.version else tree
