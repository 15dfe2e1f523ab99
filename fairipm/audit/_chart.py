"""A small chart of lines and markers, drawn as SVG.

matplotlib draws by settings that the whole process shares, which a page must neither depend on nor
change.
"""

from base64 import b64encode
from collections.abc import Iterable
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from numpy.typing import ArrayLike

_MOST_TICKS = 6
_PADDING = 0.03  # at each end of an axis, as a share of the span of its values

# These are in the units of the image.
_WIDE_SIZE = 660, 240
_NARROW_SIZE = 330, 200
_TOP_MARGIN = 8
_RIGHT_MARGIN = 24
_BOTTOM_MARGIN = 40
_LEFT_MARGIN = 28  # beyond the longest tick label
_CHARACTER_WIDTH = 6.5


class Style(NamedTuple):
    colour: str = "#000"
    dashes: str = "none"
    marker: str = ""  # an outline around the origin
    width: float = 1.5  # of the line, or 0 for markers alone


THIN = Style(width=0.8)
_GRID = Style("#ebebeb", width=1)


class Axis(NamedTuple):
    label: str
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def over(cls, label: str, values: ArrayLike, *, percent: bool = False) -> "Axis":
        """Span the values, with a few round ticks."""
        finite = np.asarray(values, dtype=float)[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
        span = high - low
        if span == 0:
            span = abs(high) or 1
        low -= _PADDING * span
        high += _PADDING * span
        step = round_step(high - low, _MOST_TICKS)
        places = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)
        tick_format = "z.0%" if percent else "z,.8g"
        return cls(label, low, high, {place: format(place, tick_format) for place in places})


def round_step(span: float, most_steps: int) -> float:
    """Return the smallest round number that covers a span in so many steps."""
    least = span / most_steps
    steps = 10 ** np.floor(np.log10(least)) * np.array([1, 2, 2.5, 5, 10, 20])
    return steps[steps >= least][0]


class Chart:
    def __init__(self, x: Axis, y: Axis, *, is_wide: bool = True) -> None:
        self.x = x
        self.y = y
        width, height = _WIDE_SIZE if is_wide else _NARROW_SIZE
        left = _LEFT_MARGIN + _CHARACTER_WIDTH * max(map(len, y.ticks.values()))
        self._left_and_right = left, width - _RIGHT_MARGIN
        self._bottom_and_top = height - _BOTTOM_MARGIN, _TOP_MARGIN
        self._root = Element(
            "svg",
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"0 0 {width} {height}",
            style="font: 11px sans-serif",
        )
        self._draw_axes(left, height)

    def _draw_axes(self, left: float, height: float) -> None:
        """Draw the grid and the axes. The small offsets place each text beside what it labels."""
        for tick, text in self.x.ticks.items():
            self.vertical(tick, _GRID)
            across, _ = self._place(tick, self.y.low)
            self._text(text, across, height - 25, "middle")
        for tick, text in self.y.ticks.items():
            self.horizontal(tick, _GRID)
            _, down = self._place(self.x.low, tick)
            self._text(text, left - 5, down + 4, "end")
        self.line(
            [self.x.low, self.x.low, self.x.high], [self.y.high, self.y.low, self.y.low], THIN
        )
        self._text(self.x.label, sum(self._left_and_right) / 2, height - 6, "middle")
        y_label = self._text(self.y.label, -sum(self._bottom_and_top) / 2, 12, "middle")
        y_label.set("transform", "rotate(-90)")

    def line(self, x: Iterable[float], y: Iterable[float], style: Style, every: int = 1) -> None:
        """Join the points that are known, and give every few of them the style's marker."""
        places = [self._place(*point) for point in zip(x, y, strict=True)]
        points = [
            f"{across:.1f},{down:.1f}"
            for across, down in places
            if np.isfinite([across, down]).all()
        ]
        stroke = {"stroke-width": str(style.width), "stroke-dasharray": style.dashes}
        line = SubElement(self._root, "polyline", stroke, fill="none", stroke=style.colour)
        line.set("points", " ".join(points))
        if not style.marker:
            return
        for point in points[::every]:
            place = f"translate({point})"
            SubElement(self._root, "path", d=style.marker, fill=style.colour, transform=place)

    def horizontal(self, y: float, style: Style) -> None:
        self.line([self.x.low, self.x.high], [y, y], style)

    def vertical(self, x: float, style: Style) -> None:
        self.line([x, x], [self.y.low, self.y.high], style)

    def shade(self, low: float, high: float) -> None:
        """Shade a range of x. The band is a little wider, so that one of no width still shows."""
        left, bottom = self._place(low, self.y.low)
        right, top = self._place(high, self.y.high)
        outline = f"M{left - 1:.1f} {top}H{right + 1:.1f}V{bottom}H{left - 1:.1f}z"
        SubElement(self._root, "path", d=outline, fill="#808080", opacity="0.18")

    def source(self) -> str:
        """Return an image's address, so that the chart's text is no part of the page's."""
        svg = tostring(self._root)
        return f"data:image/svg+xml;base64,{b64encode(svg).decode()}"

    def _place(self, x: float, y: float) -> tuple[float, float]:
        across = np.interp(x, [self.x.low, self.x.high], self._left_and_right)
        down = np.interp(y, [self.y.low, self.y.high], self._bottom_and_top)
        return across, down

    def _text(self, text: str, x: float, y: float, anchor: str) -> Element:
        place = {"text-anchor": anchor, "x": f"{x:.1f}", "y": f"{y:.1f}"}
        element = SubElement(self._root, "text", place)
        element.text = "".join(character for character in text if character.isprintable())
        return element
