"""Every Python block in the manual runs. A page's blocks share their variables."""

import re
import runpy
from pathlib import Path

import pytest
import sklearn

import fairipm
import fairipm.plot

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "__main__"}
    with sklearn.config_context():
        for block in BLOCKS[page]:
            exec(compile(block, page, "exec"), variables)


def test_quickstart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = runpy.run_path(str(ROOT / "docs/examples/quickstart.py"))
    assert variables["report"].loc["kolmogorov", "value"] < 0.07
    assert sorted(file.name for file in tmp_path.iterdir()) == ["distributions.png", "frontier.png"]


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M))
    parts = fairipm.datasets, fairipm.metrics, fairipm.penalty, fairipm.plot
    public = {
        f"{module.__name__}.{name}" for module in (fairipm, *parts) for name in module.__all__
    }
    assert listed == public - {module.__name__ for module in parts}
