"""A chart as an SVG picture that needs nothing else."""

import math
from collections.abc import Sequence
from html import escape

BLUE = "#0b62a4"
ORANGE = "#c2570c"
GREY = "#666"
_TOP = 36
_RIGHT = 16
_HEIGHT = 230
Point = tuple[float, float]


def ticks(low: float, high: float) -> list[float]:
    """About five round values that take in both."""
    span = high - low or abs(high) or 1
    power = 10 ** math.floor(math.log10(span / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= span)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


class Chart:
    """x runs from 0 to `x_end`, and y over `levels`, which are ruled. `left` and `below` are the room for labels."""

    def __init__(self, title: str, x_end: float, levels: Sequence[float], *, width: int, left: int, below: int) -> None:
        self._x_end = x_end
        self._levels = levels
        self._width = width
        self._left = left
        self._below = below
        self._parts = [
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="12" y="18" font-weight="bold">{escape(title)}</text>',
        ]
        for level in levels:
            self.rule(level, "#ddd")
            self._parts.append(f'<text x="{left - 6}" y="{self._y(level) + 4}" text-anchor="end">{level:.6g}</text>')

    def _x(self, x: float) -> float:
        return round(self._left + x / self._x_end * (self._width - self._left - _RIGHT), 1)

    def _y(self, y: float) -> float:
        low = self._levels[0]
        high = self._levels[-1]
        return round(_TOP + _HEIGHT * (high - y) / (high - low), 1)

    def rule(self, y: float, colour: str, *, dashed: bool = False) -> None:
        dashes = ' stroke-dasharray="5 4"' if dashed else ""
        self._parts.append(f'<path d="M{self._left} {self._y(y)}H{self._width - _RIGHT}" stroke="{colour}"{dashes}/>')

    def line(self, points: Sequence[Point], colour: str) -> None:
        places = " ".join(f"{self._x(x)},{self._y(y)}" for x, y in points)
        self._parts.append(f'<polyline fill="none" stroke="{colour}" stroke-width="2" points="{places}"/>')

    def dots(self, points: Sequence[Point], colour: str, opacity: float = 1) -> None:
        for x, y in points:
            self._parts.append(
                f'<circle cx="{self._x(x)}" cy="{self._y(y)}" r="3.5" fill="{colour}" fill-opacity="{opacity}"/>'
            )

    def label(self, x: float, text: str, *, slanted: bool = False) -> None:
        turn, anchor = (" rotate(-45)", "end") if slanted else ("", "middle")
        place = f"translate({self._x(x)} {_TOP + _HEIGHT + 18}){turn}"
        self._parts.append(f'<text transform="{place}" text-anchor="{anchor}">{escape(text)}</text>')

    def caption(self, text: str) -> None:
        place = f'x="{self._x(self._x_end / 2)}" y="{_TOP + _HEIGHT + self._below - 8}"'
        self._parts.append(f'<text {place} text-anchor="middle">{escape(text)}</text>')

    def svg(self) -> str:
        size = f'width="{self._width}" viewBox="0 0 {self._width} {_TOP + _HEIGHT + self._below}"'
        font = 'font-family="sans-serif" font-size="12"'
        return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>{"".join(self._parts)}</svg>'
