"""What a recipe adds that its new upstream now has."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from builder.recipe.python_section import python_section, requirement_of
from builder.recipe.sources.base_python import require_python
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.inputs import Inputs
from builder.tables.loading import LoadedTable
from builder.tables.table import Problem


def tables_caught_up(tables: Sequence[LoadedTable], left_out: Sequence[Problem]) -> Iterator[str]:
    every = Counter(each.table for each in left_out)
    held = Counter(e.table for e in left_out if e.kind.startswith("in-"))
    for pin, table in tables:
        if held[table.name] and every[table.name] >= len(table.rows):
            yield f"upstream now has every key that {pin.name} gives, so its entry can go"
        elif held[table.name]:
            yield f"upstream now has {held[table.name]} of the keys of {pin.name}, and its own rows are used for them"


def packages_caught_up(new: Inputs) -> Iterator[str]:
    """Raises where the base is out of reach."""
    manifest = new.manifest
    if not (lines := python_section(manifest.sections).packages):
        return
    installed = require_python(ImageFilesystem(new.image(), new.context, whole=True), manifest.base).installed
    for line in lines:
        wanted = requirement_of(line, manifest.path)
        if wanted.url or (held := installed.get(canonicalize_name(wanted.name))) is None:
            continue
        if held.satisfies(wanted):
            yield f"the new base has {held.name} {held.version}, so {line} can go from python.packages"
        with suppress(InvalidVersion):
            if any(
                each.operator == "==" and Version(each.version) < Version(held.version) for each in wanted.specifier
            ):
                yield f"the new base has {held.name} {held.version}, and {line} would now downgrade it"
