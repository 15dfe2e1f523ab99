"""Imports point one way only, and what does not train works without JAX."""

import ast
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from fairipm import FairBoostingClassifier
from tests.saved_models import GROUP, LABEL, X

ROOT = Path(__file__).parents[1]
FILES = {
    file.relative_to(ROOT / "fairipm").as_posix(): ast.parse(file.read_text("utf-8"))
    for file in sorted((ROOT / "fairipm").rglob("*.py"))
}
every_file = pytest.mark.parametrize("name", FILES)
# From the bottom up.
LAYERS = [
    "_types _warnings _trainer _progress _sklearn _state _wrappers",
    "_data _grouping",
    "_objective",
    "_network penalty datasets",
    "metrics",
    "_trees",
    "_base _tasks _network_base _boosting_base _classifier _regressor _boosting _tree_bins",
    "_budget _selection _search",
    "plot audit onnx __init__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
ONLY_IN = {
    "jax": ("_network/engine/", "penalty.py"),
    "optax": ("_network/engine/",),
    "lightgbm": ("_trees/backend.py",),
    "matplotlib": ("plot/", "audit/"),
    "skl2onnx": ("onnx.py",),
}


def imported(node):
    if isinstance(node, ast.Import):
        yield from (alias.name.split(".") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ([*node.module.split("."), alias.name] for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@every_file
def test_imports(name):
    top = name.split("/")[0].removesuffix(".py")
    for library, *rest in imported(FILES[name]):
        assert name.startswith(ONLY_IN.get(library, ""))
        if library == "fairipm":
            assert LEVEL[rest[0]] <= LEVEL[top]
        elif library == "sklearn":
            assert top not in ("_data", "_objective", "_network", "_trees") or name in (
                "_trees/table.py",
                "_network/finish.py",
            )
            assert name == "_sklearn.py" or not any(map(is_private, rest))


@every_file
def test_no_class_uses_anothers_underscore_members(name):
    own = {n.name for n in ast.walk(FILES[name]) if isinstance(n, ast.FunctionDef)}
    own |= {"_replace", "_asdict", "_fields", "_getframe"}  # public despite their names
    for node in ast.walk(FILES[name]):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
            assert name == "_sklearn.py" or ast.unparse(node.value) in ("self", "cls", "super()")
        assert not (isinstance(node, ast.Name) and node.id == "locals")


WITHOUT_JAX = """
import json, pickle, sys
from pathlib import Path


class Blocker:
    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] in ("jax", "jaxlib", "optax"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


sys.meta_path.insert(0, Blocker())
import matplotlib, numpy as np, pytest
matplotlib.use("Agg")
import fairipm
from fairipm import metrics
from fairipm.audit import AuditReport
from fairipm.plot import FrontierDisplay, GroupCDFDisplay
from tests.saved_models import GROUP, LABEL, VALUE, X, outputs

folder, groups = Path("tests/saved_models/format_1"), {"sensitive_features": GROUP}
expected = json.loads((folder / "expected.json").read_text())
models = {file.stem: pickle.loads(file.read_bytes()) for file in folder.glob("*.pickle")}
for name, model in models.items():
    np.testing.assert_allclose(outputs(model), expected[name], atol=1e-12)
scores = models["regressor"].predict(X)
for name in metrics.__all__:
    cut_off = {"threshold": 0} if name == "ratio_unfairness" else {}
    if name.endswith(("_unfairness", "_report")):
        getattr(metrics, name)(VALUE, scores, **groups, **cut_off)
assert metrics.kolmogorov_scorer(models["search"], X, VALUE, **groups) < 0
GroupCDFDisplay.from_estimator(models["classifier"], X, **groups)
FrontierDisplay.from_estimator(models["search"])
assert "<table" in AuditReport.from_estimator(models["search"], X, VALUE, **groups)._repr_html_()
boosted = pickle.loads(sys.stdin.buffer.read())
refitted = fairipm.FairBoostingClassifier(**boosted.get_params()).fit(X, LABEL, **groups)
assert outputs(refitted) == outputs(boosted)
with pytest.raises(ImportError, match="jax"):
    fairipm.FairRegressor().fit(X, VALUE, **groups)
"""


@pytest.mark.slow
def test_auditing_and_serving_need_no_jax():
    boosted = FairBoostingClassifier(max_iter=5, random_state=0)
    saved = pickle.dumps(boosted.fit(X, LABEL, sensitive_features=GROUP))
    subprocess.run([sys.executable, "-c", WITHOUT_JAX], input=saved, cwd=ROOT, check=True)
