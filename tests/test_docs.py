"""Every Python block in the manual runs, and bears out what the page says of it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import fairipm
from docs.run import PAGES, ROOT, blocks, run
from fairipm._data.checks import LIMITS
from fairipm.metrics import unfairness_report

SLOW = {"README", "insurance", "lending", "pay", "search", "streams"}


def readme(search, ordinary, X_test, y_test, sex_test, grid, **_):
    before, after = (
        unfairness_report(
            y_test, model.predict_proba(X_test), sensitive_features=sex_test, random_state=0
        ).loc["kolmogorov"]
        for model in (ordinary, search)
    )
    assert before["ci_low"] > 3 * search.max_unfairness
    # An uncertified budget holds on new rows only to within their noise.
    assert after["value"] < search.max_unfairness + after["noise_floor"] / 2
    assert grid.best_params_["fairness_weight"] > 0
    assert Path("audit.html").exists()


def lending(before, after, worst, search, changes, **_):
    assert before.set_index("group").loc["Black", "impact_ratio_high"] < 0.8
    assert after["impact_ratio"].min() >= worst > 0.8
    assert search.best_unfairness_ <= search.max_unfairness
    assert changes.min() >= 0 < changes.max()


def insurance(before, after, search, rates, balance, **_):
    assert search.certified_
    assert after[1] < search.max_unfairness < before[1] / 2
    assert 0 < after[0] < before[0]
    assert list(np.sign(rates["fair"] - rates["observed"]).iloc[[0, -1]]) == [-1, 1]
    assert balance == pytest.approx(1, abs=0.05)


def pay(before, after, mistake, **_):
    assert after["gap within"] < before["gap within"] / 3
    assert after["spread"] > 0.9 * before["spread"]
    assert mistake["spread"] < 0.3 * before["spread"]
    assert mistake["R2"] < after["R2"] - 0.2


def search(search, **_):
    assert search.certified_


CLAIMS = {
    "README": readme,
    "lending": lending,
    "insurance": insurance,
    "pay": pay,
    "search": search,
}


def verdicts(output):
    """Return the part of an output that does not vary with the machine."""
    return bool(output), re.findall(r"FairnessWarning|True|False", output or "")


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW)) for page in PAGES]
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    with threadpool_limits(1, "openmp"):  # LightGBM's threads crawl beside other tests
        outputs = list(run(page, variables))
    assert [*map(verdicts, outputs)] == [verdicts(block["shown"]) for block in blocks(page)]
    if page in CLAIMS:
        CLAIMS[page](**variables)


def test_the_example_programs_are_the_readmes_blocks():
    for block, name in zip(blocks("README"), ["quickstart", "grid_search"], strict=True):
        program = (ROOT / f"docs/examples/{name}.py").read_text("utf-8")
        assert program.split("\n\n", 1)[1] == block["code"]


@pytest.mark.slow
def test_the_grid_search_example_needs_no_extras():
    blocked = dict.fromkeys(["lightgbm", "matplotlib", "skl2onnx"])
    program = (ROOT / "docs/examples/grid_search.py").read_text("utf-8")
    code = f"import sys; sys.modules.update({blocked})\n{program}"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M))
    names = "audit", "datasets", "metrics", "onnx", "penalty", "plot"
    parts = [getattr(fairipm, name) for name in names]
    public = {
        f"{module.__name__}.{name}" for module in (fairipm, *parts) for name in module.__all__
    }
    assert listed == public - {module.__name__ for module in parts}


def test_every_size_limit_is_listed():
    page = (ROOT / "docs/inputs.md").read_text("utf-8")
    for name, limit in LIMITS.items():
        assert re.search(rf"^\| `{name}` \| {limit:,}(?!,?\d)", page, re.M), name
