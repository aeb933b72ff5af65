"""Saves and restores what a feed changes in a Ray worker that other tasks share."""

import os
import random
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import threadpoolctl


def save_random_states(stack: ExitStack, generators: Iterable[Any]) -> None:
    """Make `stack` restore the state of the global generators and of `generators`."""
    torch = sys.modules.get("torch")
    for generator in np.random, random, *([torch.default_generator] if torch else []), *generators:
        if isinstance(generator, np.random.BitGenerator):
            stack.callback(setattr, generator, "state", generator.state)
        elif isinstance(generator, np.random.RandomState) or generator is np.random:
            stack.callback(generator.set_state, generator.get_state(legacy=False))
        elif isinstance(generator, random.Random) or generator is random:
            if not isinstance(generator, random.SystemRandom):
                stack.callback(generator.setstate, generator.getstate())
        else:
            stack.callback(generator.set_state, generator.get_state())


def save_thread_counts(stack: ExitStack, variable_names: Iterable[str]) -> None:
    """Make `stack` restore the environment variables and the sizes of the thread pools."""
    for name in variable_names:
        if name in os.environ:
            stack.callback(partial(os.environ.update, {name: os.environ[name]}))
        else:
            stack.callback(os.environ.pop, name, None)
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        stack.callback(library.set_num_threads, library.get_num_threads())
    if torch := sys.modules.get("torch"):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
