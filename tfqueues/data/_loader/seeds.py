"""The seed of a `Loader`, which comes from its argument, from PyTorch or from a state."""

import random
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from tfqueues._specs.state_dict import State
from tfqueues._utils.arguments import as_count, as_integer


def as_seed(seed: Any) -> int:
    return as_integer(seed, "seed") % 2**64


class LoaderSeed:
    """Chooses a missing seed on first use, from PyTorch's generator if PyTorch is imported.

    Such a seed is drawn again after PyTorch is seeded again.

    Attributes:
        is_explicit: Whether the user chose the seed.
        first_epoch: The epoch for which the seed was drawn. Random numbers count epochs from it.
    """

    def __init__(self, seed: Any) -> None:
        self._value = None if seed is None else as_seed(seed)
        self.is_explicit = seed is not None
        self.first_epoch = 0
        # The generator's state before the draw, and its seeds that do not require a new draw.
        self._torch_state: bytes | None = None
        self._torch_seeds: list[int] = []

    def get_value(self, is_used: bool = True) -> int:
        """Return the seed. Unless `is_used`, choosing it consumes no random number of PyTorch."""
        if self._value is None:
            torch = sys.modules.get("torch")
            if torch is None or not is_used:
                self._value = secrets.randbits(63)
            else:
                self._torch_state = _get_torch_state(torch)
                self._torch_seeds = [torch.default_generator.initial_seed()]
                self._value = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        return self._value

    def start_epoch(self, epoch: int, is_resumed: bool) -> None:
        """Discard a seed from PyTorch if `torch.manual_seed` was called after its draw."""
        if not self._torch_seeds or (torch := sys.modules.get("torch")) is None:
            return
        torch_seed = torch.default_generator.initial_seed()
        if is_resumed:
            self._torch_seeds = [self._torch_seeds[0], torch_seed]
        elif torch_seed not in self._torch_seeds or _get_torch_state(torch) == self._torch_state:
            self._value, self.first_epoch = None, epoch

    def get_state(self) -> State:
        return {
            "is_explicit": self.is_explicit,
            "first_epoch": self.first_epoch,
            "torch_seed": self._torch_seeds[0] if self._torch_seeds else None,
        }

    def copy_with_state(self, value: Any, state: State | None) -> "LoaderSeed":
        """Return the seed of a state. `state` is None for a state of version 0.1."""
        seed = LoaderSeed(as_seed(value))
        seed.is_explicit = self.is_explicit if state is None else bool(state["is_explicit"])
        if state is not None:
            seed.first_epoch = as_count(state["first_epoch"], "first_epoch")
            if state["torch_seed"] is not None:
                seed._torch_seeds.append(as_seed(state["torch_seed"]))
                if torch := sys.modules.get("torch"):
                    seed._torch_seeds.append(torch.default_generator.initial_seed())
        return seed


def _get_torch_state(torch: Any) -> bytes:
    return bytes(torch.default_generator.get_state().numpy())


@contextmanager
def use_shared_random_state(seed: int) -> Iterator[None]:
    """Seed the global generators identically on every rank, and restore them afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
            torch.default_generator.manual_seed(seed)
        yield
