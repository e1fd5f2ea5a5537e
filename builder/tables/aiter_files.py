"""The files of one aiter that bear on its tables, from its source or from an image, with the recipe's patches."""

import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from builder.oci.filesystem import LayerStack
from builder.patches.patched_tree import PatchedTree
from builder.recipe.upstreams import AITER

Changes = Mapping[str, bytes | None]


@dataclass(frozen=True)
class AiterFiles:
    """Paths start at the package's folder, so a kernel's source is ../csrc/NAME."""

    origin: str
    read_stock: Callable[[str], bytes | None]
    list_stock: Callable[[str], Iterable[str]]
    patched: Changes = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    prebuilt: Collection[str] | None = None  # the compiled modules; only an image can tell

    def read(self, path: str) -> bytes | None:
        return self.patched[path] if path in self.patched else self.read_stock(path)

    def text(self, path: str) -> str:
        return (self.read(path) or b"").decode(errors="replace")

    def listing(self, folder: str) -> list[str]:
        changed = {posixpath.basename(p): data for p, data in self.patched.items() if posixpath.dirname(p) == folder}
        return sorted(name for name in {*self.list_stock(folder), *changed} if changed.get(name, b"") is not None)

    def beside(self, path: str) -> str:
        """A path of the repository that lies outside the package. A wheel has those in aiter_meta."""
        top = path.partition("/")[0]
        return f"../aiter_meta/{path}" if self.listing(f"../aiter_meta/{top}") else f"../{path}"


def changes_in(aiter: PatchedTree | None) -> dict[str, bytes | None]:
    changes = aiter.changes if aiter else {}
    return {posixpath.relpath(path, AITER.package): state.data if state else None for path, state in changes.items()}


def files_in_source(aiter: PatchedTree) -> AiterFiles:
    package = aiter.tree.package_folder

    def read(path: str) -> bytes | None:
        return (package / path).read_bytes() if (package / path).is_file() else None

    def listing(folder: str) -> list[str]:
        return [file.name for file in (package / folder).glob("*")]

    return AiterFiles(f"aiter {aiter.tree.label}", read, listing, changes_in(aiter))


def files_in_image(filesystem: LayerStack, package: str, patched: Changes, stale: Collection[str] = ()) -> AiterFiles:
    """`stale` are the paths of compiled modules that the image will not keep."""

    def listing(folder: str) -> list[str]:
        node = filesystem.find(posixpath.join(package, folder))
        return list(node.children) if node else []

    filesystem.take_in([f"{package}/jit"])
    built = [name for name in listing("jit") if name.endswith(".so") and f"{package}/jit/{name}" not in stale]
    return AiterFiles(
        "the base's aiter",
        lambda path: filesystem.read(posixpath.join(package, path)),
        listing,
        patched,
        filesystem.image.environment,
        {name.removesuffix(".so") for name in built},
    )
