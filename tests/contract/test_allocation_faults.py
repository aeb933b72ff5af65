"""The fault injection harness detects a call that is not atomic."""

import numpy as np
import pytest
from support.allocation_faults import call_with_failures, check_allocation_failures
from support.scripts import run_in_forked_process


def test_harness_accepts_atomic_call():
    assert check_allocation_failures(list, lambda items: items.append(bytes(100)), list) > 0


def test_harness_detects_partial_update():
    def append_twice(items):
        items.append(bytes(100))
        items.append(bytes(100))

    with pytest.raises(AssertionError, match="became"):
        check_allocation_failures(list, append_twice, list)


@run_in_forked_process
def test_harness_fails_array_data_allocation():
    errors = [call_with_failures(np.empty, 1000, index, 1).error for index in range(10)]
    assert any("Unable to allocate" in str(error) for error in errors)
