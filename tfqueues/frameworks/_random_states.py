"""The states of the global random generators, from which loaders draw their seeds."""

import random
import sys
from typing import Any

import numpy as np


def get_random_states() -> dict[str, Any]:
    """Return the states of Python's, NumPy's and, if it is imported, PyTorch's CPU generator.

    `torch.load` reads the result with its defaults. The words are stored as bytes, because
    `torch.save` makes a Python call for each item of a list.
    """
    states = {
        name: (header, np.asarray(words, "<u4").tobytes(), *counters)
        for name, (header, words, *counters) in [
            ("python", random.getstate()),
            ("numpy", tuple(np.random.get_state())),
        ]
    }
    if (torch := sys.modules.get("torch")) is not None:
        return states | {"torch": torch.get_rng_state().numpy().tobytes()}
    return states


def set_random_states(states: dict[str, Any]) -> None:
    """Restore the generators from a result of `get_random_states`."""
    setters: dict[str, Any] = {"python": random.setstate, "numpy": np.random.set_state}
    for name, set_state in setters.items():
        header, data, *counters = states[name]
        set_state((header, tuple(np.frombuffer(data, "<u4").tolist()), *counters))
    if "torch" in states and (torch := sys.modules.get("torch")) is not None:
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
