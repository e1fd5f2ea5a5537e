"""The file system that an image's newest layers add up to, read no deeper than asked."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field

from builder.errors import BadInput
from builder.oci.layer import OPAQUE_WHITEOUT, WHITEOUT
from builder.oci.model import Image
from builder.oci.reference import DIGEST
from builder.oci.scan import Entry, Interest, ScannedLayer, has_scan, scanned_layer
from builder.support.context import Context
from builder.support.files import human_size

MAX_SYMLINK_HOPS = 40
MAX_PATH_DEPTH = 200


@dataclass(slots=True)
class FileNode:
    entry: Entry | None = None  # None for a folder that no layer read so far has described
    layer: ScannedLayer | None = None
    children: dict[str, "FileNode"] = field(default_factory=dict)

    @property
    def is_folder(self) -> bool:
        return self.entry is None or self.entry.kind == "folder"

    def read(self) -> bytes | None:
        """A file's content, where the scan kept it."""
        return self.layer.read(self.entry) if self.layer and self.entry and self.entry.sha256 else None


class LayerStack:
    def __init__(self, image: Image, context: Context, interest: Interest) -> None:
        self.image = image
        self._context, self._interest = context, interest
        self._scanned: list[ScannedLayer] = []  # oldest first
        self._root = FileNode()
        self._warned = False

    @property
    def layers_read(self) -> int:
        return len(self._scanned)

    def read_deeper(self) -> bool:
        """Take in the next older layer. False when there is none."""
        unread = self.image.layers[: len(self.image.layers) - self.layers_read]
        if not unread:
            return False
        layer, diff_id = unread[-1], str(self.image.diff_ids[len(unread) - 1])
        unpacked = layer._replace(digest=diff_id)
        if DIGEST.fullmatch(diff_id) and has_scan(unpacked, self._context, self._interest):  # as an engine held it
            layer = unpacked
        if not self._warned and not has_scan(layer, self._context, self._interest):
            self._warned = True
            self._context.progress.say(
                f"reading the base's layers, newest first, until {self._interest.sought} are found: "
                f"at most {human_size(sum(each.size for each in unread))}, once for this base"
            )
        self._scanned.insert(0, scanned_layer(self.image, layer, self._context, self._interest))
        self._root = FileNode()
        for scanned in self._scanned:
            self._apply(scanned)
        return True

    def resolve(self, path: str) -> str:
        """The path with every symlink followed, inside the image's root."""
        pending, hops = path.split("/")[::-1], 0
        trail: list[tuple[str, FileNode | None]] = []
        while pending:
            part = pending.pop()
            if part == "..":
                del trail[-1:]
            elif part not in ("", "."):
                parent = trail[-1][1] if trail else self._root
                node = parent.children.get(part) if parent else None
                if node and node.entry and node.entry.kind == "symlink":
                    hops += 1
                    if hops > MAX_SYMLINK_HOPS:
                        raise BadInput(f"{path} in the image is a loop of symlinks", hint="repair the image")
                    if node.entry.link.startswith("/"):
                        trail.clear()
                    pending += node.entry.link.split("/")[::-1]
                else:
                    trail.append((part, node))
        return "/" + "/".join(name for name, _ in trail)

    def find(self, path: str, *, follow: bool = True) -> FileNode | None:
        folder, name = posixpath.split(path)
        node: FileNode | None = self._root
        for part in filter(None, (self.resolve(path) if follow else f"{self.resolve(folder)}/{name}").split("/")):
            node = node.children.get(part) if node else None
        return node

    def read(self, path: str) -> bytes | None:
        node = self.find(path)
        return node.read() if node else None

    def walk(self, folder: str = "/") -> Iterator[tuple[str, FileNode]]:
        start = self.find(folder)
        pending = [(folder.rstrip("/"), start)] if start else []
        while pending:
            path, node = pending.pop()
            for name, child in node.children.items():
                yield f"{path}/{name}", child
                pending.append((f"{path}/{name}", child))

    def _apply(self, layer: ScannedLayer) -> None:
        # Whiteouts hide only what older layers hold, whatever their place in the tar.
        additions = []
        for entry in layer.entries(of_interest=True):
            folder, name = posixpath.split(entry.path)
            if not name.startswith(WHITEOUT):
                additions.append(entry)
            elif parent := self.find(folder):
                if name == OPAQUE_WHITEOUT:
                    parent.children.clear()
                else:
                    parent.children.pop(name.removeprefix(WHITEOUT), None)
        # Other entries matter only where they describe or replace a folder on the way to ours.
        on_the_way = {
            "/".join(e.path.split("/")[:depth]) for e in additions for depth in range(2, e.path.count("/") + 1)
        }
        known = {path for path, _ in self.walk()}
        others = [e for e in layer.entries(of_interest=False) if e.path in on_the_way or e.path in known]
        for entry in sorted([*others, *additions], key=lambda entry: entry.path.count("/")):
            self._add(entry, layer)

    def _add(self, entry: Entry, layer: ScannedLayer) -> None:
        folder, name = posixpath.split(entry.path)
        if entry.path.count("/") > MAX_PATH_DEPTH:
            raise BadInput(f"a path in the image is over {MAX_PATH_DEPTH} folders deep", hint="repair the image")
        if not name:
            return
        parent = self._root
        for part in filter(None, self.resolve(folder).split("/")):
            if part not in parent.children or not parent.children[part].is_folder:
                parent.children[part] = FileNode()
            parent = parent.children[part]
        old = parent.children.get(name)
        keeps_children = old is not None and old.is_folder and entry.kind == "folder"
        parent.children[name] = FileNode(entry, layer, old.children if old and keeps_children else {})
