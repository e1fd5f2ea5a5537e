"""The file system that an image's newest layers add up to, read no deeper than asked."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from builder.oci.layer import OPAQUE_WHITEOUT, WHITEOUT
from builder.oci.model import Descriptor, Image
from builder.oci.reference import DIGEST
from builder.oci.scan import Entry, ScanFilter, ScannedLayer, has_scan, scanned_layer
from builder.support.context import Context
from builder.support.errors import BadInput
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
        return self.layer.read(self.entry) if self.layer and self.entry and self.entry.has_content else None


def _with_folders_above(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


class LayerStack:
    def __init__(self, image: Image, context: Context, interest: ScanFilter) -> None:
        self.image = image
        self._layers = image.layers
        self._context = context
        self._interest = interest
        self._scanned: list[ScannedLayer] = []  # oldest first
        self._tree: FileNode | None = None  # built when it is asked for, so that reading many layers replays them once
        self._whole_folders: tuple[str, ...] = ()
        self._warned = False

    @property
    def layers_read(self) -> int:
        return len(self._scanned)

    @property
    def _root(self) -> FileNode:
        if self._tree is None:
            self._tree = FileNode()
            known = {each for path in self._whole_folders for each in _with_folders_above(path)}
            for scanned in self._scanned:
                self._apply(scanned, known)
        return self._tree

    def interest_for(self, layer: Descriptor) -> ScanFilter:
        return self._interest

    def _next_layer(self) -> Descriptor:
        place = len(self._layers) - self.layers_read - 1
        layer = self._layers[place]
        diff_id = str(self.image.diff_ids[place])
        unpacked = layer._replace(digest=diff_id)  # as an engine held it
        return unpacked if DIGEST.fullmatch(diff_id) and has_scan(unpacked, self._context, self._interest) else layer

    def read_deeper(self) -> bool:
        """Take in the next older layer. False when there is none."""
        unread = self._layers[: len(self._layers) - self.layers_read]
        if not unread:
            return False
        layer = self._next_layer()
        if not self._warned and not self._is_at_hand(layer, only_if_cheap=True):
            self._warned = True
            self._context.progress.say(
                f"reading the base's layers, newest first, until {self._interest.sought} are found: "
                f"at most {human_size(sum(each.size for each in unread))}, once for this base"
            )
        self._scanned.insert(0, scanned_layer(self.image, layer, self._context, self.interest_for(layer)))
        self._tree = None
        return True

    def _is_at_hand(self, layer: Descriptor, *, only_if_cheap: bool = False) -> bool:
        if layer.digest in self.image.own_blobs or has_scan(layer, self._context, self._interest):
            return True
        holds = getattr(self.image.store, "holds", None)
        return not only_if_cheap and holds is not None and bool(holds(layer))

    def read_deeper_at_hand(self) -> bool:
        """As `read_deeper`, if that layer need not be downloaded."""
        return self.layers_read < len(self._layers) and self._is_at_hand(self._next_layer()) and self.read_deeper()

    def deepest_lists(self, endings: tuple[str, ...]) -> bool:
        """Whether the layer that was read last has an entry of interest whose path ends so."""
        return any(entry.path.endswith(endings) for entry in self._scanned[0].entries(of_interest=True))

    def take_in(self, paths: Iterable[str]) -> None:
        """From now on show everything at and under these paths, whether it is of interest or not."""
        if (folders := tuple(sorted({*self._whole_folders, *paths}))) != self._whole_folders:
            self._whole_folders = folders
            self._tree = None

    def resolve(self, path: str) -> str:
        """The path with every symlink followed, inside the image's root."""
        pending = path.split("/")[::-1]
        hops = 0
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

    def _apply(self, layer: ScannedLayer, known: set[str]) -> None:
        """`known` gathers each path that matters: what is listed, and the folders on the way to it."""
        # Whiteouts hide only what older layers hold, whatever their place in the tar.
        additions = []
        for entry in layer.entries(of_interest=True):
            folder, _, name = entry.path.rpartition("/")
            if not name.startswith(WHITEOUT):
                additions.append(entry)
                known.add(entry.path)
                if folder not in known:
                    known.update(_with_folders_above(folder))
            elif parent := self.find(folder or "/"):
                if name == OPAQUE_WHITEOUT:
                    parent.children.clear()
                else:
                    parent.children.pop(name.removeprefix(WHITEOUT), None)
        others = layer.others(known, tuple(f"{folder}/" for folder in self._whole_folders))
        parents: dict[str, FileNode] = {}
        # From the top down, so a folder that was looked up once stays as it is.
        for entry in sorted([*others, *additions], key=lambda entry: entry.path.count("/")):
            folder, _, name = entry.path.rpartition("/")
            if folder not in parents:
                parents[folder] = self._made(folder, known)
            if name:
                old = parents[folder].children.get(name)
                keeps_children = old is not None and old.is_folder and entry.kind == "folder"
                parents[folder].children[name] = FileNode(entry, layer, old.children if old and keeps_children else {})

    def _made(self, folder: str, known: set[str]) -> FileNode:
        if folder.count("/") >= MAX_PATH_DEPTH:
            raise BadInput(f"a path in the image is over {MAX_PATH_DEPTH} folders deep", hint="repair the image")
        node = self._root
        resolved = self.resolve(folder)
        if resolved != folder:
            known.update(_with_folders_above(resolved))
        for part in filter(None, resolved.split("/")):
            if part not in node.children or not node.children[part].is_folder:
                node.children[part] = FileNode()
            node = node.children[part]
        return node
