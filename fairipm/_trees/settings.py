"""The trees' parameters."""

from numbers import Integral
from typing import Any, NamedTuple

from fairipm._data.checks import LIMITS, check_count, check_number, check_option


class TreeSettings(NamedTuple):
    """The estimator's parameters of the same names."""

    smooth_groups: bool
    learning_rate: float | str
    max_iter: int | str
    max_leaf_nodes: int | str | None
    max_depth: int | None
    min_samples_leaf: int
    l2_regularization: float | str
    max_features: float
    n_jobs: int | None
    random_state: Any

    def check(self) -> None:
        check_option("smooth_groups", self.smooth_groups, (True, False))
        check_number("learning_rate", self.learning_rate, strict=True, also="auto")
        check_count("max_iter", self.max_iter, also="auto")
        if self.max_leaf_nodes is not None:
            check_count("max_leaf_nodes", self.max_leaf_nodes, low=2, also="auto")
        if self.max_depth is not None:
            check_count("max_depth", self.max_depth)
        check_count("min_samples_leaf", self.min_samples_leaf)
        check_number("l2_regularization", self.l2_regularization, also="auto")
        check_number("max_features", self.max_features, strict=True)
        if self.max_features > 1:
            raise ValueError(
                f"max_features is a share of the columns, at most 1; got {self.max_features!r}."
            )
        if self.n_jobs is not None and (not isinstance(self.n_jobs, Integral) or not self.n_jobs):
            raise ValueError(
                f"n_jobs must be None or an integer other than 0; got {self.n_jobs!r}."
            )

    def resolved(self, n_rows: int, auto: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """Return the number of rounds, and LightGBM's parameters."""
        rate, n_rounds, n_leaves, l2 = (
            auto[name] if isinstance(value := getattr(self, name), str) else value
            for name in ("learning_rate", "max_iter", "max_leaf_nodes", "l2_regularization")
        )
        # LightGBM reserves memory for every leaf that is allowed, even if no tree can have so many.
        depth = min(self.max_depth or n_rows, n_rows)
        possible = min(max(n_rows // self.min_samples_leaf, 2), 2 ** min(depth, 30))
        return int(n_rounds), {
            "learning_rate": float(rate),
            "num_leaves": int(min(n_leaves or LIMITS["max_leaf_nodes"], possible)),
            "max_depth": int(depth) if self.max_depth else -1,
            "min_data_in_leaf": int(min(self.min_samples_leaf, n_rows)),
            # Otherwise a split of categories needs 100 rows a side, whatever the line above says.
            "min_data_per_group": int(min(self.min_samples_leaf, n_rows)),
            "lambda_l2": float(l2),
            "feature_fraction_bynode": float(self.max_features),
            # The default of 32 makes a column of hundreds of categories cost many more splits.
            "max_cat_threshold": 128,
        }
