"""The wait protocol, checked exhaustively for three concurrent calls."""

import pytest

from contract.model_checker import SCENARIOS, InvariantViolation, check_calls, check_scenario


@pytest.mark.timeout(900)
@pytest.mark.parametrize("scenario_name", SCENARIOS)
def test_no_schedule_loses_wakeup_or_element(scenario_name):
    assert check_scenario(scenario_name, call_count=3) > 1000


@pytest.mark.parametrize(
    ("muted_step", "operation_names"),
    [
        ("put: start", ["take", "put"]),
        ("take: start", ["take", "put"]),
        ("take: attempt", ["take", "take", "put two"]),
        ("take: cancel", ["take", "take", "put"]),
        ("reserve: publish", ["reserve", "close"]),
        ("reserve: discard", ["reserve", "close"]),
        ("close: attempt", ["reserve", "close", "take"]),
        ("cancel all: start", ["take"]),
    ],
)
def test_model_checker_detects_discarded_wakeup(muted_step, operation_names):
    check_calls("fifo", operation_names)
    with pytest.raises(InvariantViolation, match="a call missed"):
        check_calls("fifo", operation_names, muted_step)
