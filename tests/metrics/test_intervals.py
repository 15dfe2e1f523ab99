"""How often verdicts and intervals are wrong. The benchmarks run the same cases at more length."""

import pytest

from benchmarks import verdicts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")]
N_TRIALS = 40
MOST_ERRORS = 5  # which a rate of 5% exceeds one time in seventy


@pytest.mark.parametrize("name", verdicts.BUDGETS)
def test_verdicts_at_the_edge_of_the_budget(name):
    holds, fails, _ = verdicts.verdict_rates(verdicts.BUDGETS[name], N_TRIALS)
    assert max(holds, fails) * N_TRIALS <= MOST_ERRORS


@pytest.mark.parametrize("name", verdicts.CHANGES)
def test_the_intervals_of_changes_drivers_and_calibration(name):
    coverages = verdicts.change_coverage(verdicts.CHANGES[name], N_TRIALS)
    assert (1 - min(coverages.values())) * N_TRIALS <= MOST_ERRORS + 1e-9
