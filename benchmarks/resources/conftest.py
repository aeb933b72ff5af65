"""Fixtures of the resource benchmarks."""

import numpy as np
import pytest


@pytest.fixture(scope="session")
def reused_heap_pages():
    """Free a large block, after which glibc reuses smaller ones instead of mapping new pages.

    Page faults would otherwise make cpprb's large samples more than twice as slow.
    """
    np.empty(31 << 20, np.uint8)
