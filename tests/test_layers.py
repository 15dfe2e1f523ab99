"""Imports point one way only, and what does not train works without JAX."""

import ast
import graphlib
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
MODULES = {("fairipm", *name[:-3].removesuffix("/__init__").split("/")): name for name in FILES}
# From the bottom up. Each entry is a whole folder or file, and imports only from earlier lines.
LAYERS = [
    "_core",
    "_input",
    "_grouping _budget datasets",
    "_data",
    "_objective",
    "_measure penalty",
    "_train",
    "_estimators",
    "_classifier _regressor _boosting _tree_bins",
    "metrics",
    "_selection",
    "_search",
    "scorecard plot onnx",
    "audit",
    "__init__",
]
LEVELS = {part: level for level, line in enumerate(LAYERS) for part in line.split()}
ONLY_IN = {
    "jax": ("_train/network/engine.py", "penalty.py"),
    "optax": ("_train/network/engine.py",),
    "lightgbm": ("_train/trees/backend.py",),
    "matplotlib": ("plot/",),
    "skl2onnx": ("onnx.py",),
    "sqlglot": ("scorecard/_sql.py",),
}


def part_of(name):
    return name.split("/")[0].removesuffix(".py")


def own_imports(name):
    """Return the files that a file imports, even if only for types or inside a function."""
    nodes = (node for node in ast.walk(FILES[name]) if isinstance(node, ast.ImportFrom))
    paths = (tuple(path) for node in nodes for path in imported(node) if path[0] == "fairipm")
    return {MODULES.get(path) or MODULES[path[:-1]] for path in paths}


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
    others = set(map(part_of, own_imports(name))) - {part_of(name)}
    assert all(LEVELS[other] < LEVELS[part_of(name)] for other in others)
    for library, *rest in imported(FILES[name]):
        assert name.startswith(ONLY_IN.get(library, ""))
        if library == "sklearn":
            assert name == "_core/sklearn.py" or not any(map(is_private, rest))


def test_no_imports_run_in_a_circle():
    graphlib.TopologicalSorter({name: own_imports(name) for name in FILES}).prepare()


@every_file
def test_no_class_uses_anothers_underscore_members(name):
    own = {n.name for n in ast.walk(FILES[name]) if isinstance(n, ast.FunctionDef)}
    own |= {"_replace", "_asdict", "_make", "_fields", "_getframe"}  # public despite their names
    for node in ast.walk(FILES[name]):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
            assert name == "_core/sklearn.py" or ast.unparse(node.value) in (
                "self",
                "cls",
                "super()",
            )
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
card = fairipm.FairRegressor(max_unfairness=0.4, margin=0, hidden_layer_sizes=(), max_bins=4)
assert len(card.fit(X, VALUE, **groups).binding_)
with pytest.raises(ImportError, match="jax"):
    fairipm.FairRegressor().fit(X, VALUE, **groups)
"""


@pytest.mark.slow
def test_auditing_and_serving_need_no_jax():
    boosted = FairBoostingClassifier(max_iter=5, random_state=0)
    saved = pickle.dumps(boosted.fit(X, LABEL, sensitive_features=GROUP))
    subprocess.run([sys.executable, "-c", WITHOUT_JAX], input=saved, cwd=ROOT, check=True)


def test_every_public_name_is_there_after_a_bare_import():
    program = "import fairipm; [getattr(fairipm, k) for k in fairipm.__all__ if k != 'penalty']"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
