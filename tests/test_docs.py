"""Every Python block in the manual runs, and bears out what the page says of it."""

import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

import fairipm
from docs.run import PAGES, ROOT, blocks, run
from fairipm._input.parameters import LARGEST_SIZES

SLOW = {
    "README",
    "insurance",
    "lending",
    "health",
    "pay",
    "search",
    "improving",
    "pipelines",
    "training",
}
NEEDS = {"training": "torch", "serving": "skl2onnx"}
NUMBER = re.compile(r"-?\d+\.\d*")


def readme(report, grid, **_):
    ratio = report.comparison.set_index("measure").loc["ratio"]
    assert ratio["baseline"] > 0.2 > report.budget["ci_high"].item()
    assert grid.best_params_["fairness_weight"] > 0
    assert Path("audit.html").exists()


def lending(before, report, race, people_test, served, card, **_):
    assert list(before.budget["verdict"]) == ["holds", "fails"]
    assert set(report.budget["verdict"]) == {"holds"}
    approved = (served["score"] >= card.cut_off).groupby(race[people_test.index]).mean()
    assert approved.min() / approved.max() > 0.8  # by the true race, which the lender never saw


def insurance(search, report, factors, **_):
    assert search.certified_
    assert report.budget["value"].item() < 0.1
    assert factors.query("feature == 'licence_years'")["effect"].diff().iloc[1:].max() > 0
    assert "“licence_years” now runs the other way" in Path("audit.html").read_text("utf-8")


def health(before, report, fair, **_):
    assert before.budget["verdict"].item() == "fails"
    assert report.budget["value"].item() < 0.08
    assert fair.binding_.set_index("group")["direction"]["public"] == "raised"


def filings(people, hiring, figures, **_):
    is_above = people["score"] > people["score"].median()
    assert hiring.query("attribute == 'sex'")["n_selected"].sum() == is_above.sum()
    for column in "total", "bonus":
        medians = people[people[column] > 0].groupby("sex")[column].median()
        expected = 1 - medians["female"] / medians["male"]
        assert figures[f"median gap in {column}"] == pytest.approx(expected)
    assert pd.isna(figures["mean gap in pay, in the job board"])
    assert {"female", "female, A", "'(missing)"} <= set(pd.read_csv("hiring.csv")["group"])


def pay(by_sex, **_):
    gap = by_sex[by_sex["group"] == "female"]["percent"]
    assert gap["ordinary"] == pytest.approx(gap["paid"], abs=1)
    assert gap["ordinary"] < -6 < -2.5 < gap["fair"]


def search(search, **_):
    assert search.certified_


CLAIMS = {
    "README": readme,
    "lending": lending,
    "insurance": insurance,
    "health": health,
    "pay": pay,
    "filings": filings,
    "search": search,
}


def assert_shown(printed, shown):
    """Verdicts must agree, and each decimal figure to within what varies with the machine."""
    words = r"FairnessWarning|True|False|holds|fails|undecided"
    assert re.findall(words, printed) == re.findall(words, shown)
    assert bool(printed) == bool(shown)
    found, expected = (list(map(float, NUMBER.findall(text))) for text in (printed, shown))
    assert found == pytest.approx(expected, rel=0.1, abs=0.03)


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW)) for page in PAGES]
)
def test_page(page, tmp_path, monkeypatch):
    if page in NEEDS:
        pytest.importorskip(NEEDS[page])
    monkeypatch.chdir(tmp_path)
    variables = {}
    with threadpool_limits(1, "openmp"):  # LightGBM's threads crawl beside other tests
        outputs = list(run(page, variables))
    for printed, block in zip(outputs, blocks(page), strict=True):
        assert_shown(printed, block["shown"] or "")
    if page in CLAIMS:
        CLAIMS[page](**variables)


@pytest.mark.slow
def test_the_recipe_for_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'runs.db'}")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    variables = {}
    exec(blocks("serving")[0]["code"], variables)
    model, X = variables["model"], variables["X"]
    with pytest.raises(mlflow.MlflowException, match="fairipm._regressor.FairRegressor"):
        mlflow.sklearn.log_model(model, name="refused")
    (recipe,) = re.findall(r"```py\n(.*?)```", PAGES["serving"].read_text("utf-8"), re.DOTALL)
    del variables["loaded"]
    exec(recipe, variables)
    assert (variables["loaded"].predict(X) == model.predict(X)).all()


def test_the_example_programs_are_the_readmes_blocks():
    for block, name in zip(blocks("README"), ["quickstart", "grid_search"], strict=True):
        program = (ROOT / f"docs/examples/{name}.py").read_text("utf-8")
        assert program.split("\n\n", 1)[1] == block["code"]


@pytest.mark.slow
def test_the_grid_search_example_imports_only_what_it_uses():
    blocked = dict.fromkeys(["jinja2", "lightgbm", "matplotlib", "skl2onnx"])
    program = (ROOT / "docs/examples/grid_search.py").read_text("utf-8")
    code = f"import sys; sys.modules.update({blocked})\n{program}"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M))
    names = "audit", "datasets", "metrics", "onnx", "penalty", "plot", "scorecard"
    parts = [getattr(fairipm, name) for name in names]
    public = {
        f"{module.__name__}.{name}" for module in (fairipm, *parts) for name in module.__all__
    }
    assert listed == public - {module.__name__ for module in parts}


def test_every_size_limit_is_listed():
    page = (ROOT / "docs/inputs.md").read_text("utf-8")
    for name, limit in LARGEST_SIZES.items():
        assert re.search(rf"`{name}`\D*{limit:,}(?!,?\d)", page), name


def test_signatures_are_readable_in_help():
    for module in fairipm, fairipm.audit, fairipm.metrics, fairipm.plot, fairipm.penalty:
        for name in module.__all__:
            text = pydoc.render_doc(getattr(module, name))
            assert "_SupportsArray" not in text, name
