"""From files to write and to remove, to the entries of a layer that does it."""

import posixpath
from collections.abc import Collection, Iterator, Mapping

from builder.image.survey import NEW_FOLDER_MODE
from builder.oci.filesystem import FileNode, LayerStack
from builder.oci.layer import OPAQUE_WHITEOUT, LayerEntry, whiteout
from builder.recipe.sources.tree import SYMLINK, FileState
from builder.support.errors import CheckFailed

ImageChanges = Mapping[str, FileState | None]  # by absolute path, with no symlink among its folders


def real_path(filesystem: LayerStack, path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(filesystem.resolve(folder), name)


def bytecode_folders(paths: Collection[str]) -> set[str]:
    return {f"{posixpath.dirname(path)}/__pycache__" for path in paths if path.endswith(".py")}


def _above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


class _Nodes(dict[str, FileNode | None]):
    """What is at a path, with no symlink followed."""

    def __missing__(self, path: str) -> FileNode | None:
        folder, _, name = path.rpartition("/")
        parent = self[folder]
        self[path] = parent.children.get(name) if parent else None
        return self[path]


def _stale_bytecode(changes: ImageChanges, nodes: _Nodes) -> Iterator[str]:
    for folder in bytecode_folders(changes):
        node = nodes[folder]
        for name in node.children if node else ():
            if f"{posixpath.dirname(folder)}/{name.partition('.')[0]}.py" in changes:
                yield f"{folder}/{name}"


def _with_emptied_folders(removed: set[str], kept: set[str], nodes: _Nodes, within: tuple[str, ...]) -> set[str]:
    folders = {folder for path in removed for folder in _above(path) if f"{folder}/".startswith(within)} - kept
    for folder in sorted(folders, key=len, reverse=True):
        if (node := nodes[folder]) and all(f"{folder}/{name}" in removed for name in node.children):
            removed.add(folder)
    return removed


def _folder_entries(
    folders: Collection[str], removed: Collection[str], nodes: _Nodes
) -> tuple[list[LayerEntry], dict[str, tuple[int, int]]]:
    """With each folder's owner. The base's folders stay as they are, and a new one gets its parent's owner."""
    entries = []
    owners: dict[str, tuple[int, int]] = {"": (0, 0)}
    for folder in sorted(folders):
        node = nodes[folder]
        owner = owners[folder.rpartition("/")[0]]
        if node and not node.is_folder and folder not in removed:
            raise CheckFailed(
                f"{folder} in the base is not a folder", hint="choose another place for what goes under it"
            )
        if node and node.entry and node.is_folder:
            owner = node.entry.uid, node.entry.gid
            entries.append(LayerEntry(folder, "folder", b"", node.entry.mode, *owner))
        elif not node or node.entry:  # one that the base leaves implicit stays so
            entries.append(LayerEntry(folder, "folder", b"", NEW_FOLDER_MODE, *owner))
        owners[folder] = owner
    return entries, owners


def entries_for(
    changes: ImageChanges, filesystem: LayerStack, *, within: Collection[str] = (), emptied: Collection[str] = ()
) -> list[LayerEntry]:
    """A folder at or under `within` goes with its last file. `emptied` are folders that a program will fill again.

    The file system must have taken in all of these paths, and their `bytecode_folders`.
    """
    nodes = _Nodes({"": filesystem.find("/")})
    written = {path: state for path, state in changes.items() if state}
    removed = {path for path in changes.keys() - written.keys() if nodes[path]} | set(_stale_bytecode(changes, nodes))
    needed = {folder for path in (*written, *emptied) for folder in _above(path)} | set(emptied)
    removed = _with_emptied_folders(removed, needed, nodes, tuple(f"{folder}/" for folder in within))
    gone = (removed - needed) | written.keys() | set(emptied)
    hidden = [path for path in removed - needed - written.keys() if gone.isdisjoint(_above(path))]
    entries = [*map(whiteout, hidden), *(LayerEntry(f"{folder}/{OPAQUE_WHITEOUT}") for folder in emptied)]

    folders = needed | {folder for path in hidden for folder in _above(path)}
    folder_entries, owners = _folder_entries(folders, removed, nodes)
    entries += folder_entries
    for path, state in written.items():
        old = (node := nodes[path]) and node.entry
        owner = (old.uid, old.gid) if old else owners[path.rpartition("/")[0]]
        kind, mode = ("symlink", 0o777) if state.mode == SYMLINK else ("file", state.mode & 0o777)
        entries.append(LayerEntry(path, kind, state.data, mode, *owner))  # type: ignore[arg-type]
    return entries
