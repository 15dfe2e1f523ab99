"""The fair boosted-tree estimators."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fairipm._boosting_base import BoostingEstimator
from fairipm._data.strata import positive_class
from fairipm._grouping import Grouping
from fairipm._tasks import Classifying, Regressing
from fairipm._types import Auto, Budget, Criterion, Label, Seed
from fairipm.metrics._scorers import MetricLike

Monotonic: TypeAlias = Mapping[str, int] | Mapping[int, int] | ArrayLike | None
Interactions: TypeAlias = (
    Literal["pairwise", "no_interactions"] | Collection[Collection[str | int]] | None
)


class FairBoostingClassifier(Classifying, BoostingEstimator):
    """Boosted trees whose probabilities have the same distribution in every group.

    It minimises `cross-entropy + λ D²`, where D is a kernel distance between the groups'
    distributions, so it is fair at every threshold. Predicting needs no sensitive attribute.

    `X` may be a raw table, with text, categoricals and missing values. A category that `fit` did
    not see counts as missing.

    Parameters
    ----------
    fairness_weight : float, default=1.0
        λ, the weight of the penalty. 0 trains an ordinary model; `FairSearchCV` chooses it.
    max_unfairness : float, dict or None, default=None
        A budget, or `{attribute: budget}`, which replaces λ: one fit meets it on the training
        rows, or warns. Wrap the model in `FairSearchCV` to meet it on new rows too.
    metric : {"kolmogorov", "ratio", "mean"} or fairness scorer, default="kolmogorov"
        What the budget limits. A scorer from `make_fairness_scorer` can add a cut-off.
    criterion : str, default="statistical_parity"
        What must have the same distribution in every group: the probability
        ("statistical_parity"), the probability among positives ("equal_opportunity") or within
        each class ("equalized_odds"), or the cross-entropy ("risk_parity").
    grouping : Grouping, default=None
        Which groups are compared. By default, every pair of the columns' intersections.
    offset : str, int or None, default=None
        A column of `X`, by name or position, that is added to the raw output with a coefficient of
        1: log-odds, such as those of a model in use. It needs two classes.
        It is not a feature. Fairness holds for the final prediction.
    kernel : {"energy", "gaussian", "laplacian", "linear"}, default="energy"
        The kernel that defines the distance D. "linear" matches only the groups' means.
    bandwidth : float, default=0.1
        The kernel's width, in units of probability. Only Gaussian and Laplacian kernels have one.
    smooth_groups : bool, default=True
        Steer the trees by each row's chance of being in each group, as small cross-fitted models
        estimate it from `X`. Without this, trees can reach parity on the training rows by
        memorising a small group. The estimates serve training only, and are not kept. An
        attribute of over 32 groups is never smoothed.
    learning_rate : float or "auto", default="auto"
        The factor on each tree's leaves. Steps are shortened further whenever the penalty would
        make them overshoot. "auto" grows with the data, from 0.05 to 0.12.
    max_iter : int or "auto", default="auto"
        The number of rounds, with no early stopping: the first trees alone are not a fair model.
        "auto" grows with the data, from 100 to 300.
    max_leaf_nodes : int, "auto" or None, default="auto"
        The most leaves in a tree. "auto" grows from 5 to 64, and None sets no limit.
    max_depth : int or None, default=None
        The most splits from a tree's root to a leaf.
    min_samples_leaf : int, default=20
        The fewest rows in a leaf. LightGBM estimates their number from the hessians.
    l2_regularization : float or "auto", default="auto"
        The L2 penalty on the leaves' values, with sample weights rescaled to a mean of 1. "auto"
        is 1, or more for a noisy target under a log link.
    max_features : float, default=1.0
        The share of the columns, drawn at random, that each split may choose from.
    monotonic_cst : dict, array of shape (n_features,) or None, default=None
        1 if the probability of the positive class may only rise with a column, -1 if it may only
        fall, and 0 if it is free; a dict names the columns. It holds exactly at every λ, and needs
        two classes. A constrained categorical must be ordered, and is then used by rank.
    interaction_cst : list of lists, {"pairwise", "no_interactions"} or None, default=None
        The sets of columns, by name or position, that may share a branch. Columns that are not
        listed form one more set.
    pos_label : label or None, default=None
        The positive class for equal opportunity and `monotonic_cst`. Usual labels need none.
    n_jobs : int or None, default=None
        The number of threads; -1 means all cores. None uses the physical cores that joblib and
        threadpoolctl allow, or one for small data. A forked process uses one.
    random_state : int, RandomState or None, default=None
        Seeds the smoothing and `max_features`. The same integer gives the same model, on any
        number of threads.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    booster_ : lightgbm.Booster
        A plain LightGBM model that gives the same probabilities without fairipm, from
        `booster_input(X)`. It leaves out any offset.
    training_unfairness_ : float
        Under a budget, the metric on the training rows, at the worst attribute.
    binding_ : DataFrame
        Under a budget, a row for each `attribute`, `stratum` and `group` that held the model back:
        the `direction` in which it was moved, and from which cut-off to which, as shares of the
        rows selected (`rate_low`, `rate_high`).
    classes_ : array
        The sorted labels.
    group_labels_ : array, dict of arrays or None
        The sorted groups, as tuples if columns were crossed, and by attribute if there are several.
        None without groups.
    feature_importances_ : array of shape (n_features,)
        Each column's share of the gain of all splits.
    loss_curve_, penalty_curve_ : list of float
        The loss and D² (0 under a budget) of the training rows after each round.
    n_iter_ : int
        The number of rounds that the model has.
    n_features_in_ : int
        The number of columns of `X`.
    feature_names_in_ : array of shape (n_features,)
        Their names, if all are strings.

    See Also
    --------
    FairBoostingRegressor : The same for numbers, counts and amounts.
    FairClassifier : A linear model or MLP under the same penalty.
    FairSearchCV : Makes a budget hold on new rows.

    Examples
    --------
    >>> from fairipm.datasets import make_hiring
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> model = FairBoostingClassifier(10, monotonic_cst=[1, 0], random_state=0)
    >>> model.fit(X, y > 0.5, sensitive_features=group).predict([[0.1, 1], [0.9, 1]])
    array([False,  True])
    """

    def __init__(
        self,
        fairness_weight: float = 1.0,
        *,
        max_unfairness: Budget | None = None,
        metric: MetricLike = "kolmogorov",
        criterion: Criterion = "statistical_parity",
        grouping: Grouping | None = None,
        offset: str | int | None = None,
        kernel: str = "energy",
        bandwidth: float = 0.1,
        smooth_groups: bool = True,
        learning_rate: float | Auto = "auto",
        max_iter: int | Auto = "auto",
        max_leaf_nodes: int | Auto | None = "auto",
        max_depth: int | None = None,
        min_samples_leaf: int = 20,
        l2_regularization: float | Auto = "auto",
        max_features: float = 1.0,
        monotonic_cst: Monotonic = None,
        interaction_cst: Interactions = None,
        pos_label: Label = None,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.fairness_weight = fairness_weight
        self.max_unfairness = max_unfairness
        self.metric = metric
        self.criterion = criterion
        self.grouping = grouping
        self.offset = offset
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.smooth_groups = smooth_groups
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.max_leaf_nodes = max_leaf_nodes
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.l2_regularization = l2_regularization
        self.max_features = max_features
        self.monotonic_cst = monotonic_cst
        self.interaction_cst = interaction_cst
        self.pos_label = pos_label
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _monotonic(self) -> np.ndarray:
        signs, classes = super()._monotonic(), self.classes_.tolist()
        if not signs.any():
            return signs
        if len(classes) > 2:
            raise ValueError(
                f"monotonic_cst needs two classes, but y has {len(classes)}. Drop the constraint, "
                "or fit one class against the rest."
            )
        # The raw output is the logit of the second class.
        return signs if positive_class(classes, self.pos_label) == 1 else -signs


class FairBoostingRegressor(Regressing, BoostingEstimator):
    """Boosted trees whose predictions have the same distribution in every group.

    It minimises `mean loss + λ D²`, where D is a kernel distance between the groups'
    distributions. The target is rescaled internally, so λ suits any units. Predicting needs no
    sensitive attribute.

    `X` may be a raw table, with text, categoricals and missing values. A category that `fit` did
    not see counts as missing.

    Parameters
    ----------
    fairness_weight : float, default=1.0
        λ, the weight of the penalty. 0 trains an ordinary model; `FairSearchCV` chooses it.
    max_unfairness : float, dict or None, default=None
        A budget, or `{attribute: budget}`, which replaces λ: one fit meets it on the training
        rows, or warns. Wrap the model in `FairSearchCV` to meet it on new rows too.
    metric : {"kolmogorov", "ratio", "mean"} or fairness scorer, default="kolmogorov"
        What the budget limits. A scorer from `make_fairness_scorer` can add a cut-off.
    loss : {"squared_error", "poisson", "gamma", "tweedie"}, default="squared_error"
        The last three are deviances with a log link, for counts, positive amounts, and amounts
        that are often zero. Their predictions are positive, and after `fit` their weighted total
        equals the target's. With an exposure, pass the rate as `y` and the exposure as
        `sample_weight`.
    power : float, default=1.5
        The power of the Tweedie loss, from 1 (Poisson) to 2 (Gamma).
    criterion : str, default="statistical_parity"
        What must have the same distribution in every group: the prediction
        ("statistical_parity"), the prediction within each bin of y ("equalized_odds"), or the
        loss ("risk_parity").
    grouping : Grouping, default=None
        Which groups are compared. By default, every pair of the columns' intersections.
    offset : str, int or None, default=None
        A column of `X`, by name or position, that is added to the raw output with a coefficient of
        1: in the target's units or, under a log link, the log of a factor.
        It is not a feature. Fairness holds for the final prediction.
    kernel : {"energy", "gaussian", "laplacian", "linear"}, default="energy"
        The kernel that defines the distance D. "linear" matches only the groups' means.
    bandwidth : float, default=0.5
        The kernel's width, in units of the rescaled target, or of the prediction's log under a
        log link. Only Gaussian and Laplacian kernels have one.
    smooth_groups : bool, default=True
        Steer the trees by each row's chance of being in each group, as small cross-fitted models
        estimate it from `X`. Without this, trees can reach parity on the training rows by
        memorising a small group. The estimates serve training only, and are not kept. An
        attribute of over 32 groups is never smoothed.
    learning_rate : float or "auto", default="auto"
        The factor on each tree's leaves. Steps are shortened further whenever the penalty would
        make them overshoot. "auto" grows with the data, from 0.05 to 0.12.
    max_iter : int or "auto", default="auto"
        The number of rounds, with no early stopping: the first trees alone are not a fair model.
        "auto" grows with the data, from 100 to 300.
    max_leaf_nodes : int, "auto" or None, default="auto"
        The most leaves in a tree. "auto" grows from 5 to 64, and None sets no limit.
    max_depth : int or None, default=None
        The most splits from a tree's root to a leaf.
    min_samples_leaf : int, default=20
        The fewest rows in a leaf. LightGBM estimates their number from the hessians.
    l2_regularization : float or "auto", default="auto"
        The L2 penalty on the leaves' values, with sample weights rescaled to a mean of 1. "auto"
        is 1, or more for a noisy target under a log link.
    max_features : float, default=1.0
        The share of the columns, drawn at random, that each split may choose from.
    monotonic_cst : dict, array of shape (n_features,) or None, default=None
        1 if the prediction may only rise with a column, -1 if it may only fall, and 0 if it is
        free; a dict names the columns. It holds exactly at every λ. A constrained categorical must
        be ordered, and is then used by rank.
    interaction_cst : list of lists, {"pairwise", "no_interactions"} or None, default=None
        The sets of columns, by name or position, that may share a branch. Columns that are not
        listed form one more set.
    n_strata : int, default=4
        The number of quantile bins of y for equalized odds.
    n_jobs : int or None, default=None
        The number of threads; -1 means all cores. None uses the physical cores that joblib and
        threadpoolctl allow, or one for small data. A forked process uses one.
    random_state : int, RandomState or None, default=None
        Seeds the smoothing and `max_features`. The same integer gives the same model, on any
        number of threads.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    booster_ : lightgbm.Booster
        A plain LightGBM model that gives the same predictions without fairipm, from
        `booster_input(X)`. It leaves out any offset.
    training_unfairness_ : float
        Under a budget, the metric on the training rows, at the worst attribute.
    binding_ : DataFrame
        Under a budget, a row for each `attribute`, `stratum` and `group` that held the model back:
        the `direction` in which it was moved, and from which cut-off to which, as shares of the
        rows selected (`rate_low`, `rate_high`).
    group_labels_ : array, dict of arrays or None
        The sorted groups, as tuples if columns were crossed, and by attribute if there are several.
        None without groups.
    feature_importances_ : array of shape (n_features,)
        Each column's share of the gain of all splits.
    loss_curve_, penalty_curve_ : list of float
        The loss and D² (0 under a budget) of the training rows after each round, in rescaled units.
    n_iter_ : int
        The number of rounds that the model has.
    n_features_in_ : int
        The number of columns of `X`.
    feature_names_in_ : array of shape (n_features,)
        Their names, if all are strings.

    See Also
    --------
    FairBoostingClassifier : The same for labels.
    FairRegressor : A linear model or MLP under the same penalty.
    FairSearchCV : Makes a budget hold on new rows.

    Examples
    --------
    >>> from fairipm.datasets import make_hiring
    >>> from fairipm.metrics import kolmogorov_unfairness
    >>> X, y, group = make_hiring(2000, random_state=0)
    >>> model = FairBoostingRegressor(10, random_state=0).fit(X, y, sensitive_features=group)
    >>> kolmogorov_unfairness(y, model.predict(X), sensitive_features=group) < 0.1
    True
    """

    def __init__(
        self,
        fairness_weight: float = 1.0,
        *,
        max_unfairness: Budget | None = None,
        metric: MetricLike = "kolmogorov",
        loss: str = "squared_error",
        power: float = 1.5,
        criterion: Criterion = "statistical_parity",
        grouping: Grouping | None = None,
        offset: str | int | None = None,
        kernel: str = "energy",
        bandwidth: float = 0.5,
        smooth_groups: bool = True,
        learning_rate: float | Auto = "auto",
        max_iter: int | Auto = "auto",
        max_leaf_nodes: int | Auto | None = "auto",
        max_depth: int | None = None,
        min_samples_leaf: int = 20,
        l2_regularization: float | Auto = "auto",
        max_features: float = 1.0,
        monotonic_cst: Monotonic = None,
        interaction_cst: Interactions = None,
        n_strata: int = 4,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.fairness_weight = fairness_weight
        self.max_unfairness = max_unfairness
        self.metric = metric
        self.loss = loss
        self.power = power
        self.criterion = criterion
        self.grouping = grouping
        self.offset = offset
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.smooth_groups = smooth_groups
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.max_leaf_nodes = max_leaf_nodes
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.l2_regularization = l2_regularization
        self.max_features = max_features
        self.monotonic_cst = monotonic_cst
        self.interaction_cst = interaction_cst
        self.n_strata = n_strata
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
