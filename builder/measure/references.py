"""Published figures to set beside a measurement. They are a file of the workspace."""

from typing import Annotated

from msgspec import Meta

from builder.recipe.shipped import shipped_root
from builder.recipe.toml_files import read_toml
from builder.recipe.workspace import Workspace
from builder.support.formats import Line, Section, as_written

_FILE = "patches/references.toml"


class _Reference(Section):
    model: Line
    figures: Line


class _References(Section):
    format: Annotated[int, Meta(ge=1, le=1)] = 1
    reference: tuple[_Reference, ...] = ()


def references_for(model: str, workspace: Workspace) -> list[str]:
    path = workspace.root / _FILE if (workspace.root / _FILE).is_file() else shipped_root() / _FILE
    return [each.figures for each in as_written(read_toml(path), _References, path).reference if each.model in model]
