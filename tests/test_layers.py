"""Imports point one way only."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fairipm"
# From the bottom up: a layer's modules, and the libraries that it may not import.
LAYERS = [
    ("_warnings _checks _groups _cells", "jax optax sklearn matplotlib"),
    ("_kernels penalty", "pandas sklearn matplotlib"),
    ("_engine", "pandas sklearn matplotlib"),
    ("metrics datasets", "jax optax matplotlib"),
    ("_state _progress _defaults _scaling _base", "jax optax matplotlib"),
    ("_fit _partial_fit _classifier _regressor _tree_bins", "jax optax matplotlib"),
    ("_budget _path _folds _search", "jax optax matplotlib"),
    ("plot __init__", "jax optax"),
]
LEVEL = {name: level for level, (names, _) in enumerate(LAYERS) for name in names.split()}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("name", sorted(str(f.relative_to(PACKAGE)) for f in PACKAGE.rglob("*.py")))
def test_imports(name):
    level = LEVEL[Path(name).parts[0].removesuffix(".py")]
    for library, *rest in imported(PACKAGE / name):
        assert library not in LAYERS[level][1].split()
        if library == "fairipm":
            assert LEVEL[rest[0]] <= level
        else:
            assert not any(part.startswith("_") for part in rest[:-1])
