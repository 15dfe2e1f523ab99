"""Run benchmarks, and write their tables and figures into the docs."""

import argparse
import importlib
import warnings

import matplotlib
from sklearn.exceptions import ConvergenceWarning

from benchmarks.output import Output
from fairipm import FairnessWarning

OF_MODELS = ["holding", "decisions", "constants", "budgets", "speed", "scale", "tradeoff", "trees"]
OF_INTERVALS = ["coverage", "verdicts", "people", "certificate", "proxies"]
NAMES = [*OF_MODELS, *OF_INTERVALS, "scorecards", "corrections", "checks", "hiring"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="small, no slow peers, docs untouched")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"unknown benchmark {unknown}; choose from {NAMES}")
    matplotlib.use("Agg")
    # Sweeps go past the point of collapse, and timed fits stop early, on purpose.
    warnings.filterwarnings("ignore", ".*(collapsed|rule costs)", FairnessWarning)
    warnings.filterwarnings("ignore", category=ConvergenceWarning)
    output = Output(arguments.quick)
    for name in arguments.names or NAMES:
        importlib.import_module(f"benchmarks.{name}").run(output)
