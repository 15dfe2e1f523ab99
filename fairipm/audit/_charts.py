"""A small line chart in SVG.

matplotlib draws by settings that the whole process shares. A page must neither depend on those nor
change them, even for a moment, since another thread may be drawing.
"""

from base64 import b64encode
from collections.abc import Iterable
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from numpy.typing import ArrayLike


class Style(NamedTuple):
    colour: str = "#000"
    dashes: str = "none"
    marker: str = ""  # an outline around the origin
    width: float = 1.5  # of the line, or 0 for markers alone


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
        margin = 0.03 * ((high - low) or abs(high) or 1)
        low, high = low - margin, high + margin
        step = round_step(high - low, 6)
        places = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)
        ticks = {at: f"{at:z.0%}" if percent else f"{at:z,.8g}" for at in places}
        return cls(label, low, high, ticks)


def round_step(span: float, most_steps: int) -> float:
    """Return the smallest round number that covers a span in so many steps."""
    steps = 10 ** np.floor(np.log10(span / most_steps)) * np.array([1, 2, 2.5, 5, 10, 20])
    return steps[steps >= span / most_steps][0]


class Chart:
    def __init__(self, x: Axis, y: Axis, *, is_wide: bool = True) -> None:
        self.x, self.y = x, y
        width, height = (660, 240) if is_wide else (330, 200)
        left = 28 + 6.5 * max(map(len, y.ticks.values()))
        self._across, self._up = (left, width - 24), (height - 40, 8)
        self._root = Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.attrib |= {"viewBox": f"0 0 {width} {height}", "style": "font: 11px sans-serif"}
        for at, text in x.ticks.items():
            self.upright(at, Style("#ebebeb", width=1))
            self._text(text, self._place(at, y.low)[0], height - 25, "middle")
        for at, text in y.ticks.items():
            self.level(at, Style("#ebebeb", width=1))
            self._text(text, left - 5, self._place(x.low, at)[1] + 4, "end")
        self.line([x.low, x.low, x.high], [y.high, y.low, y.low], Style(width=0.8))
        self._text(x.label, sum(self._across) / 2, height - 6, "middle")
        self._text(y.label, -sum(self._up) / 2, 12, "middle").set("transform", "rotate(-90)")

    def line(self, x: Iterable[float], y: Iterable[float], style: Style, every: int = 1) -> None:
        """Join the points that are known, and give every few of them the style's marker."""
        places = [self._place(*point) for point in zip(x, y, strict=True)]
        points = [f"{a:.1f},{b:.1f}" for a, b in places if np.isfinite([a, b]).all()]
        stroke = {"stroke-width": str(style.width), "stroke-dasharray": style.dashes}
        line = SubElement(self._root, "polyline", stroke, fill="none", stroke=style.colour)
        line.set("points", " ".join(points))
        for point in points[::every] if style.marker else []:
            place = f"translate({point})"
            SubElement(self._root, "path", d=style.marker, fill=style.colour, transform=place)

    def level(self, y: float, style: Style) -> None:
        self.line([self.x.low, self.x.high], [y, y], style)

    def upright(self, x: float, style: Style) -> None:
        self.line([x, x], [self.y.low, self.y.high], style)

    def shade(self, low: float, high: float) -> None:
        (left, bottom), (right, top) = self._place(low, self.y.low), self._place(high, self.y.high)
        outline = f"M{left - 1:.1f} {top}H{right + 1:.1f}V{bottom}H{left - 1:.1f}z"
        SubElement(self._root, "path", d=outline, fill="#808080", opacity="0.18")

    def source(self) -> str:
        """Return an image's address, so that the chart's text is no part of the page's."""
        svg = tostring(self._root)
        return f"data:image/svg+xml;base64,{b64encode(svg).decode()}"

    def _place(self, x: float, y: float) -> tuple[float, float]:
        across = np.interp(x, [self.x.low, self.x.high], self._across)
        return across, np.interp(y, [self.y.low, self.y.high], self._up)

    def _text(self, text: str, x: float, y: float, anchor: str) -> Element:
        element = SubElement(
            self._root, "text", {"text-anchor": anchor}, x=f"{x:.1f}", y=f"{y:.1f}"
        )
        element.text = "".join(filter(str.isprintable, text))
        return element
