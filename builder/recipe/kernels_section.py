"""[kernels] of a manifest: where the compiled kernels of its image come from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from builder.support.formats import Section, text

KERNELS = "kernels"
Source = Literal["rows", "dry-run"]


class CapturePin(Section):
    if_incomplete = "`dayzero ship` writes this entry; remove it to begin afresh"

    file: Path
    sha256: Annotated[str, text("a 64-digit SHA-256", r"[0-9a-fA-F]{64}")]


class KernelsSection(Section):
    ahead_of_time: tuple[Source, ...] = ("rows", "dry-run")
    captured: CapturePin | None = None

    @property
    def bakes_any(self) -> bool:
        return bool(self.ahead_of_time or self.captured)


def kernels_section(sections: Mapping[str, Any]) -> KernelsSection | None:
    section: KernelsSection | None = sections.get(KERNELS)
    return section


def bakes_kernels(sections: Mapping[str, Any]) -> bool:
    section = kernels_section(sections)
    return section is not None and section.bakes_any
