"""What `ship` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builder.measure.compare import Comparison
from builder.ship.state import SHIP_FORMAT, ShipStep, step_that_stopped
from builder.support.files import human_size
from builder.support.json_records import JsonRecord
from builder.support.verdicts import Verdict


@dataclass
class Outlook(JsonRecord):
    """What a rehearsal says of the real run. A figure that is not known is None."""

    not_rehearsed: list[str] = field(default_factory=list)
    server_starts: int | None = None
    shapes_to_tune: dict[str, int] | None = None  # by kind of table
    image_bytes: int | None = None  # compressed
    weight_bytes: int | None = None

    def work_ahead(self) -> list[str]:
        shapes = ", ".join(f"{count} of {kind}" for kind, count in (self.shapes_to_tune or {}).items()) or "none"
        image = self.image_bytes and f"{human_size(self.image_bytes)}, less the layers that each has"
        weights = self.weight_bytes and f"about {human_size(self.weight_bytes)}, unless it has them"
        return [
            f"server starts: {self.server_starts or 'not known'}",
            f"shapes to tune: {'not known' if self.shapes_to_tune is None else shapes}",
            f"the image, to each node and to the registry: {image or 'not known'}",
            f"the weights, to each node: {weights or 'not known'}",
        ]


@dataclass
class ShipResult(JsonRecord):
    manifest: str
    steps: list[ShipStep]
    verdict: Verdict = "pass"
    digest: str | None = None
    ref: str | None = None  # of the release
    page: Path | None = None
    outlook: Outlook | None = None  # of `rehearse`
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # untuned against tuned, by profile

    json_omits = ("comparisons",)

    @property
    def stopped_at(self) -> ShipStep | None:
        return step_that_stopped(self.steps)

    def to_json(self) -> dict[str, Any]:
        return {"format": SHIP_FORMAT, "kind": "ship-rehearsal" if self.outlook else "ship", **super().to_json()}
