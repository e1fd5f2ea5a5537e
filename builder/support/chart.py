"""A chart as an SVG picture that needs nothing else."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from builder.support.pages import render

BLUE = "#0b62a4"
ORANGE = "#c2570c"
GREY = "#666"
_TOP = 36
_RIGHT = 16
Point = tuple[float, float]


def ticks(low: float, high: float) -> list[float]:
    """About five round values that take in both."""
    span = high - low or abs(high) or 1
    power = 10 ** math.floor(math.log10(span / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= span)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


class PointSeries(NamedTuple):
    points: Sequence[Point]
    colour: str
    opacity: float = 1


@dataclass
class Chart:
    """What support/templates/chart.svg draws. x runs from 0 to `x_end`, and y over `levels`, which are ruled."""

    title: str
    x_end: float
    levels: Sequence[float]
    width: int
    left: int  # the room for labels, in pixels
    below: int
    plot_height: int = 230
    limit: float = 0  # a level with a dashed rule
    caption: str = ""
    has_slanted_labels: bool = False
    labels: list[tuple[float, str]] = field(default_factory=list)
    lines: list[PointSeries] = field(default_factory=list)
    dots: list[PointSeries] = field(default_factory=list)
    names: list[tuple[Point, str]] = field(default_factory=list)  # each is written beside its point

    @property
    def right(self) -> int:
        return self.width - _RIGHT

    @property
    def bottom(self) -> int:
        return _TOP + self.plot_height

    @property
    def height(self) -> int:
        return self.bottom + self.below

    def x(self, value: float) -> float:
        return round(self.left + value / self.x_end * (self.right - self.left), 1)

    def y(self, value: float) -> float:
        low = self.levels[0]
        high = self.levels[-1]
        return round(_TOP + self.plot_height * (high - value) / (high - low), 1)

    def svg(self) -> str:
        return render("support/templates/chart.svg", chart=self)
