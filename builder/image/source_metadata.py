"""What an overlaid source needs of the base's Python, and what pip is to know of it."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement

from builder.image.changes import ImageChanges
from builder.image.installing import updated_record
from builder.recipe.sources.base_python import BasePython, Distribution, name_of, requirements_in
from builder.recipe.sources.gpu_packages import FOR_A_GPU, KERNEL_LIBRARIES, ROCM_BUILDS, as_installed
from builder.recipe.sources.tree import FileState


def _is_for_a_gpu(requirement: Requirement) -> bool:
    return bool(FOR_A_GPU.match(name_of(requirement)) or ROCM_BUILDS.fullmatch(name_of(requirement)))


def _line(requirement: Requirement) -> str:
    return str(requirement).partition(";")[0].strip()


def other_kernels(needs: Sequence[Requirement], python: BasePython) -> list[str] | None:
    """A wheel has no source of sglang's compiled kernels, but names their version. None if that tells nothing."""
    for requirement in needs:
        if name_of(requirement) in KERNEL_LIBRARIES and (held := as_installed(name_of(requirement), python.installed)):
            return [] if held.satisfies(requirement) else [f"{_line(requirement)}: the base has {held.version}"]
    return None


def gaps(needs: Sequence[Requirement], python: BasePython, old: Distribution | None) -> Iterator[str]:
    """One line for each requirement that the image does not meet, but only one for all that the base did without."""
    before = {name_of(each): each.specifier for each in requirements_in(old.metadata)} if old else {}
    done_without = []
    for requirement in filter(python.wants, needs):
        held = as_installed(name_of(requirement), python.installed)
        line = _line(requirement)
        if held and held.satisfies(requirement):
            continue
        if _is_for_a_gpu(requirement):
            if held and before.get(held.name) != requirement.specifier and held.name not in KERNEL_LIBRARIES:
                yield f"it asks for {line}; the base's own build, {held.version}, stays"
        elif not held and name_of(requirement) in before:
            done_without.append(f'"{line}"')
        else:
            yield f'it needs {line}, and the image has {held.version if held else "none"}: add "{line}" to python.packages'
    if done_without:
        yield f"the base lacks these already; if they are needed, add to python.packages: {', '.join(done_without)}"


def _metadata(old: Distribution, version: str, needs: Sequence[Requirement] | None, python: BasePython) -> bytes:
    """The base's, which is the one for ROCm, with the new source's versions."""
    headers, gap, description = old.metadata.partition("\n\n")
    lines = re.sub(r"(?m)^Version:.*", f"Version: {version}", headers, count=1).splitlines()
    if needs is not None:
        new = {name_of(each): each for each in needs if python.wants(each) and not _is_for_a_gpu(each)}
        listed = requirements_in(old.metadata)
        kept = [each for each in listed if name_of(each) in new or _is_for_a_gpu(each) or not python.wants(each)]
        for each in (each for each in kept if name_of(each) in new and not each.url):
            each.specifier = new[name_of(each)].specifier
        added = [each for name, each in new.items() if name not in map(name_of, listed)]
        lines = [line for line in lines if not line.startswith("Requires-Dist:")]
        lines += [f"Requires-Dist: {each}" for each in (*kept, *added)]
    return ("\n".join(lines) + (gap or "\n") + description).encode()


def metadata_changes(
    old: Distribution, version: str, needs: Sequence[Requirement] | None, python: BasePython, sources: ImageChanges
) -> ImageChanges:
    """Its .dist-info under the new version. An editable install's RECORD does not list the sources."""
    site, stem = posixpath.split(old.folder)
    folder = f"{site}/{stem.partition('-')[0]}-{version}.dist-info"
    files = {path: node.read() for path, node in python.filesystem.walk(old.folder) if not node.is_folder}
    changes: dict[str, FileState | None] = dict.fromkeys(files)
    changes |= {folder + path.removeprefix(old.folder): FileState(data or b"") for path, data in files.items()}
    changes[f"{folder}/METADATA"] = FileState(_metadata(old, version, needs, python))
    if (record := files.get(f"{old.folder}/RECORD")) is not None:
        listed = {path: state for path, state in sources.items() if path.startswith(f"{site}/")}
        changes[f"{folder}/RECORD"] = FileState(updated_record(record, site, {**listed, **changes}))
    return changes
