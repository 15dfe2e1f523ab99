"""Where results go: into the docs, or in quick mode into an ignored folder."""

import os
import platform
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import jax
import pandas as pd

DOCS = Path(__file__).parents[1] / "docs"


class Output:
    def __init__(self, quick):
        self.quick = quick
        self._figures = Path(__file__).with_name("quick") if quick else DOCS / "figures"

    def table(self, name, rows, *, timed=False):
        """Print rows as Markdown, and put them between their markers in the docs.

        A table of times names its machine, since benchmarks can be run one by one.
        """
        frame = pd.DataFrame(rows).fillna("")
        lines = [frame.columns, ["---"] * frame.shape[1], *frame.itertuples(index=False)]
        text = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
        print(f"\n{name}\n{text}", flush=True)
        self._write(name, f"{text}\n\n{_machine()}" if timed else text)
        self._write("software", _software())

    def ranges(self, name, rows):
        """Print every case, and put only the range of each column's percentages in the docs."""
        cases = pd.DataFrame(rows).set_index("Case")
        print(f"\n{cases.to_string()}")
        found = {k: cases[k].str.findall(r"[\d.]+(?=%)").explode().astype(float) for k in cases}
        spans = {k: f"{each.min():.1f}% to {each.max():.1f}%" for k, each in found.items()}
        self.table(name, [{"Cases": len(cases), **spans}])

    def _write(self, name, text):
        start = f"<!-- table: {name} -->"
        (page,) = (page for page in DOCS.glob("*.md") if start in page.read_text("utf-8"))
        if not self.quick:
            block = re.compile(f"{start}.*?<!-- end -->", re.DOTALL)
            filled = block.sub(
                lambda _: f"{start}\n\n{text}\n\n<!-- end -->", page.read_text("utf-8")
            )
            page.write_text(filled, "utf-8")

    def figure(self, name, figure):
        self._figures.mkdir(exist_ok=True)
        figure.savefig(self._figures / f"{name}.png", dpi=100)


def _machine():
    info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    hardware = f"{models[0] if models else platform.processor()}, {os.cpu_count()} cores"
    return f"Timed on {hardware}, with JAX on the {jax.default_backend().upper()}."


def _software():
    names = (
        "jax",
        "scikit-learn",
        "lightgbm",
        "fairlearn",
        "fairgbm",
        "oxonfair",
        "optbinning",
        "glum",
    )
    software = ", ".join(f"{name} {_version(name)}" for name in names)
    return f"The figures are for Python {platform.python_version()}, {software}."


def _version(name):
    try:
        return version(name)
    except PackageNotFoundError:
        return "absent"
