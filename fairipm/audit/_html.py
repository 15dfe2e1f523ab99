"""Build HTML in which every string is text, unless it was built here."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape

# Every rule starts with the page's own class, so that none reaches the notebook around it.
STYLE = """
& { max-width: 52em; margin: 0 auto; padding: 1em 1.5em; background: #fff; color: #1c1c1c;
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; print-color-adjust: exact; }
& h1 { font-size: 1.8em; line-height: 1.2; margin: 0.5em 0; }
& h2 { font-size: 1.25em; margin: 1.6em 0 0.5em; border-bottom: 1px solid #ccc; }
& h3 { font-size: 1.05em; margin: 1.1em 0 0.3em; }
& h2, & h3, & .heading, & .intro { break-after: avoid; }
& p, & li, & .key { break-inside: avoid; }
& p, & li { margin: 0.5em 0; text-align: left; }
& .note { color: #555; font-size: 0.87em; }
& .key { background: #f0f4f9; border-left: 3px solid #1f5f99; padding: 0.2em 1em; margin: 0.6em 0; }
& table { width: 100%; margin: 0.6em 0; border-collapse: collapse; table-layout: auto;
  color: inherit; font-size: 0.87em; font-variant-numeric: tabular-nums; }
& tbody tr { background: #fff; break-inside: avoid; }
& th, & td { padding: 0.25em 0.55em; border-bottom: 1px solid #e2e2e2; text-align: left;
  vertical-align: top; }
& thead th { border-bottom: 1px solid #555; vertical-align: bottom; }
& td.text { min-width: 7em; }
& .settings td:first-child { width: 11em; white-space: nowrap; }
& .number { text-align: right; overflow-wrap: break-word; }
& th.number { min-width: 4em; }
& div + .note { break-before: avoid; }
& td.number { white-space: nowrap; }
& .heading th { background: #f2f2f2; }
& .marked td { background: #f0f4f9; font-weight: 600; }
& .scroll { overflow-x: auto; }
& .panels { break-inside: avoid; }
& figure { display: inline-block; width: 50%; margin: 0.3em 0; vertical-align: bottom; }
& figure:only-of-type { width: 100%; }
& figcaption { font-size: 0.87em; font-weight: 600; text-align: center; }
& img { width: 100%; margin: 0; }
& .legend { display: flex; flex-wrap: wrap; gap: 0.1em 1.2em; font-size: 0.87em; }
& .legend svg { margin-right: 0.4em; }
@media print { & { max-width: none; padding: 0; font-size: 10pt; }
  & .scroll { overflow: visible; } }
""".replace("&", "div.fairipm-audit")


class Html(str):
    """Markup that is not to be escaped again."""


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """`class_` stands for `class`, and an underscore within a name for a hyphen."""
    shown = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value
    )
    inner = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    if name in ("img", "meta"):
        return Html(f"<{name}{shown}>")
    return Html(f"<{name}{shown}>{inner}</{name}>" + "\n" * (name in ("p", "tr", "div", "li")))


def paragraphs(texts: Iterable[str]) -> list[Html]:
    return [tag("p", text) for text in texts]


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def bullets(texts: Iterable[str]) -> Html:
    return tag("ul", *(tag("li", text) for text in texts))


def image(svg: bytes, description: str) -> Html:
    # Inline, matplotlib's SVG would restyle the whole document and share its ids with others.
    return tag("img", src=f"data:image/svg+xml;base64,{b64encode(svg).decode()}", alt=description)


class Table:
    """The columns whose positions are in `text` hold words, and the others numbers."""

    def __init__(self, headings: Sequence[str], text: Sequence[int] = (0,)) -> None:
        self._kinds = ["text" if index in text else "number" for index in range(len(headings))]
        self._head, self._rows = self._cells("th", headings), list[Html]()

    def add(self, cells: Sequence[str], *, remark: str = "", is_marked: bool = False) -> None:
        """`remark` fills the columns that are left after `cells`."""
        n_left = len(self._kinds) - len(cells)
        rest = [tag("td", remark, colspan=n_left, class_="note")] if n_left else []
        self._rows.append(tag("tr", *self._cells("td", cells), *rest, class_="marked" * is_marked))

    def add_heading(self, text: str) -> None:
        self._rows.append(tag("tr", tag("th", text, colspan=len(self._kinds)), class_="heading"))

    def html(self) -> Html:
        table = tag("table", tag("thead", tag("tr", *self._head)), tag("tbody", *self._rows))
        return tag("div", table, class_="scroll")

    def _cells(self, name: str, cells: Sequence[str]) -> list[Html]:
        return [tag(name, cell, class_=self._kinds[index]) for index, cell in enumerate(cells)]
