"""Guard an estimator's fitted state: against a failed fit, and across releases."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.base import BaseEstimator

# Raise this, and extend `_migrate`, whenever parameters or fitted attributes change.
FORMAT_VERSION = 4
_KEY = "_fairipm_format"


class VersionedEstimator(BaseEstimator):
    """An estimator that updates a state saved by an earlier release, and refuses a later one."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), _KEY: FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop(_KEY)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This {type(self).__name__} was saved in format version {version} by a newer "
                f"fairipm; this one reads up to version {FORMAT_VERSION}. Upgrade fairipm."
            )
        super().__setstate__(self._migrate(state, version))

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Return a state that was saved in format `version` as the current format has it."""
        return state


def remember_parameters(estimator: BaseEstimator) -> None:
    """Keep the parameters that a fit used, for a page that must describe the fitted model."""
    vars(estimator)["_parameters"] = estimator.get_params(deep=False)


def fitted_parameters(estimator: BaseEstimator) -> dict[str, Any]:
    return getattr(estimator, "_parameters", None) or estimator.get_params(deep=False)


@contextmanager
def unchanged_on_failure(estimator: Any) -> Iterator[None]:
    """Restore the estimator's attributes if the block fails. It must rebind, never mutate, them."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise
