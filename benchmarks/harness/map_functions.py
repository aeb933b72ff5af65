"""Map functions for worker processes. This module imports no ML framework."""

import numpy as np


def make_light_element(index):
    return np.full(32, index, np.float32), index


def make_heavy_element(index):
    """Return an element after about 0.2 ms of pure-Python computation."""
    total = 0
    for step in range(6000):
        total += step * step
    return np.full(32, total % 7, np.float32), index


def discard_heavy_elements(count):
    for index in range(count):
        make_heavy_element(index)
