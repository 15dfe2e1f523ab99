"""What both displays need from matplotlib, which is imported only to draw."""

from typing import Any

# Text properties under which a user's label appears as typed, dollar signs and all.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def pyplot() -> Any:
    import matplotlib.pyplot

    return matplotlib.pyplot


def add_legend(ax: Any, handles: list[Any], labels: list[str], **options: Any) -> None:
    """Add a legend whose labels appear exactly as they were typed."""
    # The labels are set afterwards, because a legend may drop one that starts with an underscore.
    legend = ax.legend(handles, ["label"] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **AS_TYPED)
