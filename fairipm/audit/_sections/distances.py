"""The section "Other distances between groups"."""

from fairipm._measure.rule import METRICS
from fairipm.audit._attributes import FEWEST_ROWS
from fairipm.audit._findings import Findings
from fairipm.audit._sections.about import About
from fairipm.audit._sections.rows import Row, rows_of


def distance_rows(found: Findings, about: About) -> list[Row]:
    """Return the distances that the summary does not give, each with `title` and `is_withheld`."""
    is_plain_distance = not found.rule.metric_params and not about.is_of_rates
    rows = []
    for row in rows_of(found.distances.reset_index()):
        if is_plain_distance and row["metric"] == found.rule.metric:
            continue
        # In the scores' units, the distance to a group of one would give that person's score.
        is_withheld = (
            row["fewest_people"] < FEWEST_ROWS
            and row["metric"] != "kolmogorov"
            and about.over_controls != "mean"
        )
        rows.append(row | {"title": METRICS[row["metric"]].title, "is_withheld": is_withheld})
    return rows
