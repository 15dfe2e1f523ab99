"""Run the manual's Python blocks, and rewrite the output that is shown under each.

    python docs/run.py                          rewrite the outputs of every page
    python docs/run.py lending README           rewrite those of some pages
    python docs/run.py lending --data FOLDER    run a tutorial on its real file, and only print

A page's blocks share their variables. What a block prints, and the fairness warnings that it
raises, go into a `text` block straight after it. A block under the comment `<!-- real data -->`
runs only with --data, in place of the page's first block.
"""

import argparse
import io
import re
import tempfile
import textwrap
import warnings
from contextlib import chdir, redirect_stdout
from pathlib import Path

import sklearn

from fairipm import FairnessWarning

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"^(?P<source>(?P<real><!-- real data -->\n\n)?```python\n(?P<code>.*?)^```\n)"
    r"(?:\n```text\n(?P<shown>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
PAGES = {
    path.stem: path
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if BLOCK.search(path.read_text("utf-8"))
}


def blocks(page, real=False):
    """Return the page's blocks in the order in which they run."""
    found = list(BLOCK.finditer(PAGES[page].read_text("utf-8")))
    usual = [block for block in found if not block["real"]]
    return [block for block in found if block["real"]] + usual[1:] if real else usual


def run(page, variables, folder=None):
    """Run the page in the current folder, and yield what each block prints."""
    variables["__name__"] = "__main__"
    with sklearn.config_context():
        for block in blocks(page, real=folder is not None):
            code = block["code"].replace('Path("data")', f"Path({str(folder)!r})")
            yield _output(compile(code, page, "exec"), variables)


def _output(code, variables):
    def show(message, category, *place):
        if category is FairnessWarning:
            print(textwrap.fill(f"FairnessWarning: {message}", 88))
        else:
            show_as_usual(message, category, *place)

    show_as_usual = warnings.showwarning
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("always", FairnessWarning)
        warnings.showwarning = show
        exec(code, variables)
    return re.sub(r"(?m) +$", "", printed.getvalue())


def refresh(page):
    with tempfile.TemporaryDirectory() as work, chdir(work):
        outputs = iter(list(run(page, {})))

    def with_output(block):
        output = "" if block["real"] else next(outputs)
        return block["source"] + (f"\n```text\n{output}```\n" if output else "")

    PAGES[page].write_text(BLOCK.sub(with_output, PAGES[page].read_text("utf-8")), "utf-8")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pages", nargs="*", metavar="PAGE", help=f"any of {', '.join(PAGES)}")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the real file")
    arguments = parser.parse_args()
    has_real = [page for page in PAGES if any(block["real"] for block in blocks(page, real=True))]
    allowed = has_real if arguments.data else list(PAGES)
    if set(arguments.pages) - set(allowed):
        parser.error(f"PAGE must be among {', '.join(allowed)}")
    for page in arguments.pages or allowed:
        print(PAGES[page].relative_to(ROOT), flush=True)
        if arguments.data is None:
            refresh(page)
            continue
        for output in filter(None, run(page, {}, arguments.data)):
            print(output, flush=True)


if __name__ == "__main__":
    main()
