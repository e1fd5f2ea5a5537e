"""Which of aiter's prebuilt modules a change makes stale.

aiter's `compile_ops` imports jit/NAME.so, and compiles it from csrc/ only if that fails. Its ninja goes by file times, so
jit/build/NAME must go too. A .co file under hsa/ is loaded at run time; the CSV that lists it is compiled in.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from builder.oci.filesystem import LayerStack
from builder.patches.patched_tree import PatchedTree
from builder.patches.reach import AITER_BUILD_SETTINGS, is_aiter_kernel
from builder.support.files import parse_json_object

Read = Callable[[str], bytes | None]
_INCLUDE = re.compile(rb'#\s*include\s*[<"](?:[^>"\n]*/)?([^/>"\n]+)')
_PATH = re.compile(r"\{AITER_(CSRC|GRADLIB|META|ROOT)_DIR\}/([\w./+-]+)(?: -m (\w+))?")
_FOLDERS = {"CSRC": "csrc/", "GRADLIB": "gradlib/"}


class StaleBuilds(NamedTuple):
    modules: list[str]  # files to remove
    folders: list[str]  # to empty

    @property
    def names(self) -> list[str]:
        return [posixpath.basename(path).removesuffix(".so") for path in self.modules]


def needs_compiling(path: str) -> bool:
    """Whether it can matter to a compiler. aiter imports the Python of cpp_itfs like any other."""
    return not path.endswith((".co", ".md")) and not re.fullmatch(r"csrc/cpp_itfs/.*\.py", path)


def _with_includers(changed: Collection[str], files: Iterable[str], read: Read) -> set[str]:
    """Headers go by their last name, which can only make the answer larger."""
    includers: dict[str, list[str]] = {}
    for file in files:
        for header in _INCLUDE.findall(read(file) or b""):
            includers.setdefault(header.decode(errors="replace"), []).append(file)
    found = set(changed)
    pending = list(changed)
    while pending:
        more = set(includers.get(posixpath.basename(pending.pop()), ())) - found
        found |= more
        pending += more
    return found


def _made_from(settings: Mapping[str, Any]) -> Iterator[str]:
    """Patterns for the files that go into a module."""
    for key in ("srcs", "blob_gen_cmd"):
        for root, path, kernels in _PATH.findall(str(settings.get(key, ""))):
            path = posixpath.normpath(_FOLDERS.get(root, "") + path)
            if key == "blob_gen_cmd" and not path.startswith("hsa/"):
                path = posixpath.dirname(path)  # a generator reads what lies beside it
            yield rf"{re.escape(path)}(/.*)?"
            yield from [rf"hsa/[^/]+/{kernels}/.*"] if kernels else []


def stale_modules(changed: Collection[str], after: PatchedTree, old_settings: bytes | None) -> dict[str, bool] | None:
    """Whether each module that this aiter knows is stale; None if it does not say how they are built."""

    def read(path: str) -> bytes | None:
        state = after.read(path)
        return state.data if state else None

    changed = [path for path in changed if is_aiter_kernel(after.tree.upstream, path) and needs_compiling(path)]
    if not changed:
        return {}
    if (text := read(AITER_BUILD_SETTINGS)) is None:
        return None
    new, old = (parse_json_object(data, AITER_BUILD_SETTINGS, "correct it") for data in (text, old_settings or b"{}"))
    root = after.tree.root
    files = {str(file.relative_to(root)) for top in _FOLDERS.values() for file in (root / top).rglob("*")}
    tainted = _with_includers(changed, files | set(changed), read)
    stale = dict.fromkeys(old.keys() - new.keys(), True)
    for name, settings in new.items():
        made_from = re.compile("|".join(_made_from(settings)) or "$^")
        stale[name] = settings != old.get(name) or any(map(made_from.fullmatch, tainted))
    return dict(sorted(stale.items()))


def stale_by_patches(patched: PatchedTree) -> dict[str, bool] | None:
    settings = patched.tree.read(AITER_BUILD_SETTINGS)
    return stale_modules(patched.changes, patched, settings.data if settings else None)


def stale_builds(stale: Mapping[str, bool], filesystem: LayerStack, package: str) -> StaleBuilds:
    """In an image that was read whole. A variant is named after its module; what no module explains goes too."""

    def is_stale(stem: str) -> bool:
        plain = stem.removeprefix("module_")
        named = [name for name in stale if f"{plain}_".startswith(f"{name.removeprefix('module_')}_")]
        return stale[max(named, key=len)] if named else any(stale.values())

    if not stale:
        return StaleBuilds([], [])
    jit = f"{package}/jit"
    filesystem.take_in([jit])
    top = filesystem.find(jit)
    builds = filesystem.find(f"{jit}/build")
    modules = [
        f"{jit}/{name}" for name in (top.children if top else ()) if name.endswith(".so") and is_stale(name[:-3])
    ]
    made = [name for name, node in (builds.children.items() if builds else ()) if node.is_folder]
    folders = [f"{jit}/build/{name}" for name in made if is_stale(name)]
    templates = [path for path, _ in filesystem.walk() if path.endswith("/.aiter/build")]  # kept by arguments alone
    return StaleBuilds(sorted(modules), sorted(folders + templates))


def with_modules(stale: StaleBuilds, names: Collection[str], filesystem: LayerStack, package: str) -> StaleBuilds:
    """With these prebuilt modules too."""
    folders = [path for name in names if filesystem.find(path := f"{package}/jit/build/{name}")]
    modules = [f"{package}/jit/{name}.so" for name in names]
    return StaleBuilds(sorted({*stale.modules, *modules}), sorted({*stale.folders, *folders}))


def first_start_line(names: Collection[str]) -> str:
    return f"aiter compiles these when they are first called, which can take minutes each: {', '.join(names)}"
