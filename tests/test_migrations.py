import json
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import skops.io
from sklearn.base import clone

from fairipm._core import migrations
from tests.saved_models import GROUP, VALUE, X, continued, make_models, outputs
from tests.saved_models.scorers import AWARE, make_scorers, scored

LOAD = """
import json, pickle, sys, joblib, skops.io
from tests.saved_models import continued, outputs
names = ["FairClassifier", "FairRegressor", "FairSearchCV", "TreeBinEncoder", "FairnessScorer"]
names += ["FairBoostingClassifier", "FairBoostingRegressor", "Grouping", "Scorecard"]
trusted = [t for t in skops.io.get_untrusted_types(file=sys.argv[3]) if t.split(".")[-1] in names]
loaded = [
    pickle.load(open(sys.argv[1], "rb")),
    joblib.load(sys.argv[2]),
    skops.io.load(sys.argv[3], trusted=trusted),
]
print(json.dumps([[*map(outputs, m.values()), outputs(continued(m["stream"]))] for m in loaded]))
"""


pytestmark = pytest.mark.filterwarnings("ignore:(The rule costs|.*may not hold on new rows)")


@pytest.fixture(scope="module")
def models():
    return make_models()


@pytest.mark.slow
def test_round_trips_in_a_new_process(tmp_path):
    models, files = make_models(), [tmp_path / name for name in ("pickle", "joblib", "skops")]
    files[0].write_bytes(pickle.dumps(models))
    joblib.dump(models, files[1])
    skops.io.dump(models, files[2])
    command = [sys.executable, "-c", LOAD, *files]
    loaded = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    assert loaded == [[*map(outputs, models.values()), outputs(continued(models["stream"]))]] * 3


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_models_saved_by_every_release_load_whole(version, models):
    folder = Path(__file__).with_name("saved_models") / f"format_{version}"
    expected = json.loads((folder / "expected.json").read_text())
    loaded = {file.stem: pickle.loads(file.read_bytes()) for file in folder.glob("*.pickle")}
    assert loaded.keys() == expected.keys() - {"stream, continued"}
    for name, model in loaded.items():
        np.testing.assert_allclose(outputs(model), expected[name], atol=1e-12)
        assert vars(model).keys() == vars(models[name]).keys()
        assert repr(model.get_params()) == repr(clone(model).get_params())
    resumed = outputs(continued(loaded["stream"]))
    np.testing.assert_allclose(resumed, expected["stream, continued"], atol=1e-3)


def test_a_newer_format_is_refused(models, monkeypatch):
    for model in models.values():
        with monkeypatch.context() as patch:
            patch.setattr(migrations, "FORMAT_VERSION", migrations.FORMAT_VERSION + 1)
            saved = pickle.dumps(model)
        with pytest.raises(ValueError, match="newer fairipm.*Upgrade"):
            pickle.loads(saved)


def test_only_waiting_rows_are_saved(models):
    for name, model in models.items():
        saved = pickle.dumps(model)
        held = [k for k in range(1, len(X)) if X[k, 1].tobytes() in saved]
        if name == "stream":
            assert 0 < len(held) < 50
            assert held == list(range(held[0], 150))
        else:
            assert not held
            assert not any(value.tobytes() in saved for value in VALUE[1:])


OTHERS = Path(__file__).with_name("saved_models") / "format_1" / "others"
EXPECTED = json.loads((OTHERS / "expected.json").read_text())


def test_released_scorers_load():
    model = pickle.loads((OTHERS.parent / "regressor.pickle").read_bytes())
    loaded = pickle.loads((OTHERS / "scorers.pickle").read_bytes())
    assert scored(loaded, model) == pytest.approx(EXPECTED["scorers"])
    assert repr(loaded) == repr(make_scorers())
    assert loaded["unweighted"].get_metadata_routing().score.requests["sample_weight"] is False


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_released_budget_rule_loads_inside_its_search():
    search = pickle.loads((OTHERS / "grid_search.pickle").read_bytes())
    assert search.score(AWARE, VALUE) == pytest.approx(EXPECTED["grid_search"])
    assert search.refit(search.cv_results_) == EXPECTED["best_index"]
    assert clone(search).fit(AWARE, VALUE, sensitive_features=GROUP).best_index_ == 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_released_skops_file_loads_with_the_released_trusted_list():
    trusted = [
        "fairipm._classifier.FairClassifier",
        "fairipm._regressor.FairRegressor",
        "fairipm._search.FairSearchCV",
        "fairipm._tree_bins.TreeBinEncoder",
        "fairipm.metrics._scorers.FairnessScorer",
    ]
    loaded = skops.io.load(OTHERS / "all.skops", trusted=trusted)
    expected = json.loads((OTHERS.parent / "expected.json").read_text())
    for name, model in loaded["models"].items():
        np.testing.assert_allclose(outputs(model), expected[name], atol=1e-12)
    actual = scored(loaded["scorers"], loaded["models"]["regressor"])
    assert actual == pytest.approx(EXPECTED["scorers"])


DOCUMENTED = """FairClassifier FairRegressor FairBoostingClassifier FairBoostingRegressor
FairSearchCV TreeBinEncoder FairnessScorer Grouping"""
SAVED_KEYS = {
    "stream": {
        "_strata": "edges of_bin names is_binned",
        "_scaling": "center scale y_center y_scale",
        "_seen": "steps rows",
        "_stream": "layers moments recent_lengths X target cells offset",
    },
    "boosting": {
        "_schema": "categories unordered complete empty spellings booleans singles special "
        "as_missing",
        "_coverage": "attributes control_columns control_levels is_weighted",
    },
    "scorecard": {"_design": "columns edges bulks totals stand_ins"},
    "budgeted": {"_rule": "metric max_unfairness target_type selection_rate"},
}


@pytest.mark.parametrize("name", SAVED_KEYS)
def test_the_saved_keys_are_the_formats(name, models):
    state = models[name].__getstate__()
    for key, inner in SAVED_KEYS[name].items():
        assert set(state[key]) == set(inner.split())


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_older_model_saves_again_with_skops(version):
    folder = Path(__file__).with_name("saved_models") / f"format_{version}"
    for file in folder.glob("*.pickle"):
        saved = skops.io.dumps(model := pickle.loads(file.read_bytes()))
        trusted = skops.io.get_untrusted_types(data=saved)
        assert {name.rsplit(".", 1)[1] for name in trusted} <= set(DOCUMENTED.split())
        assert outputs(skops.io.loads(saved, trusted=trusted)) == outputs(model)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_older_classifier_decides_at_a_half_and_was_fitted_with_no_margin(version):
    folder = Path(__file__).with_name("saved_models") / f"format_{version}"
    loaded = [pickle.loads(file.read_bytes()) for file in folder.glob("*.pickle")]
    assert {each.threshold_ for each in loaded if hasattr(each, "classes_")} == {0.5}
    assert not any(k.cv_results_["margin"].any() for k in loaded if hasattr(k, "cv_results_"))


def test_an_older_fit_to_a_budget_claims_nothing_about_rows_that_it_never_measured():
    def load(version, name):
        file = Path(__file__).with_name("saved_models") / f"format_{version}" / f"{name}.pickle"
        return pickle.loads(file.read_bytes())

    with_no_margin = load(3, "budgeted").best_estimator_
    assert with_no_margin.expected_unfairness_ == with_no_margin.training_unfairness_
    assert np.isnan(load(4, "scorecard").expected_unfairness_)
    assert not hasattr(load(4, "classifier"), "expected_unfairness_")
