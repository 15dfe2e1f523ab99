"""matplotlib, imported only when something is drawn."""

from typing import Any

# Text properties under which a user's label appears as typed, dollar signs and all.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def pyplot() -> Any:
    import matplotlib.pyplot

    return matplotlib.pyplot


def add_legend(ax: Any, handles: list[Any], labels: list[str], **options: Any) -> None:
    # The labels are set afterwards, because a legend may drop one that starts with an underscore.
    legend = ax.legend(handles, ["label"] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **AS_TYPED)


def line_style(index: int) -> dict[str, Any]:
    """Go through the current style's colours, however many it has, and then change the dashes."""
    # Not "C0" and so on, which are looked up when drawing, perhaps under another style.
    cycle = pyplot().rcParams["axes.prop_cycle"].by_key().get("color", "k")
    colors = [color for at, color in enumerate(cycle) if color not in cycle[:at]]
    lap, position = divmod(index, len(colors))
    dashes = "-" if lap == 0 else (0, (5, 1.5) * (lap % 2) + (1, 1.5) * (lap // 2))
    return {"color": colors[position], "linestyle": dashes}
