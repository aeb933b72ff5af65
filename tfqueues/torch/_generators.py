"""Finds the random generators that a loader depends on, and saves their states as plain data."""

import array
import ctypes
import functools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tfqueues.torch._plain_data import from_plain_data, to_plain_data

GLOBAL_NAMES = "torch", "python", "numpy"
# The limits of the search through attributes.
MAX_VISITED_OBJECTS = 500
MAX_CONTAINER_LENGTH = 64

_GENERATOR_TYPES = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
_LEAF_TYPES = frozenset([int, float, bool, str, bytes, type(None), np.ndarray, torch.Tensor])
_CODE_TYPES = type, types.ModuleType, types.FunctionType
_MERSENNE_STATE_BYTES = 625 * 4

# The class name and the state of each generator, by its name or its path of attributes.
GeneratorStates = dict[str, tuple[str, Any]]


def _get_state(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return "torch", ctypes.string_at(state.data_ptr(), state.nbytes)
    if isinstance(generator, random.Random):
        version, words, next_gaussian = generator.getstate()
        return "Random", (version, array.array("I", words).tobytes(), next_gaussian)
    if isinstance(generator, np.random.RandomState):
        return "RandomState", to_plain_data(generator.get_state(legacy=False))
    return "Generator", to_plain_data(generator.bit_generator.state)


def _set_state(generator: Any, class_name: str, state: Any) -> Any:
    """Return `generator` with `state`. If `generator` is None, return a new one."""
    if class_name == "torch":
        generator = generator or torch.Generator()
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif class_name == "Random":
        generator = generator or random.Random()
        generator.setstate((state[0], tuple(array.array("I", state[1])), state[2]))
    else:
        if generator is None:
            classes = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
            factory: Any = (
                np.random.Generator if class_name == "Generator" else np.random.RandomState
            )
            generator = factory(classes[state["bit_generator"]]())
        if class_name == "Generator":
            generator.bit_generator.state = from_plain_data(state)
        else:
            generator.set_state(from_plain_data(state))
    return generator


def _make_state_reader(generator: Any) -> Callable[[], tuple[str, Any]]:
    """Return a function like `_get_state`, which is fast while the state does not change.

    Reading a Mersenne Twister through its methods converts 625 words one by one, so the memory
    that holds them serves as a cache key.
    """
    if type(generator) is random.Random:
        address = id(generator) + object.__basicsize__
    elif type(bits := getattr(generator, "_bit_generator", None)) is np.random.MT19937:
        address = bits.ctypes.state_address
    else:
        return functools.partial(_get_state, generator)
    memory = (ctypes.c_char * _MERSENNE_STATE_BYTES).from_address(address)
    cache: tuple[bytes, tuple[str, Any]] = b"", ("", None)

    def read_state() -> tuple[str, Any]:
        nonlocal cache
        cached_key, result = cache
        if (key := memory.raw) != cached_key:
            result = class_name, state = _get_state(generator)
            # Consuming the cached normal deviate does not change the words.
            has_cached_normal = (
                state[2] is not None if class_name == "Random" else state.get("has_gauss")
            )
            cache = b"" if has_cached_normal else key, result
        return result

    return read_state


@functools.lru_cache(maxsize=len(GLOBAL_NAMES))
def _get_global_reader(generator: Any, bit_generator: Any) -> Callable[[], tuple[str, Any]]:
    """Return the reader of a global generator, whose cache then serves every epoch."""
    return _make_state_reader(generator)


def _get_children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple | dict):
        if len(value) > MAX_CONTAINER_LENGTH:
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, _CODE_TYPES) or not type(value).__dictoffset__:
        return {}
    children: dict[str, Any] = vars(value)
    return children


def get_referenced_globals(function: Any) -> dict[str, Any]:
    """Return the generators among the global variables that `function` names."""
    if not isinstance(function, types.FunctionType):
        return {}
    values = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in values.items() if isinstance(value, _GENERATOR_TYPES)}


class GeneratorSet:
    """The global generators named `global_names`, and those that `roots` refer to.

    Args:
        global_names: A subset of `GLOBAL_NAMES`.
        roots: The objects whose attributes are searched, by name.
        excluded: Objects that are not searched.
    """

    def __init__(
        self, global_names: Iterable[str], roots: Mapping[str, Any], excluded: Iterable[Any] = ()
    ) -> None:
        global_generators = {
            "torch": torch.default_generator,
            "python": random._inst,
            "numpy": np.random.mtrand._rand,
        }
        self.generators = {name: global_generators[name] for name in global_names}
        self._readers = {
            name: _get_global_reader(generator, np.random.mtrand._rand._bit_generator)
            for name, generator in self.generators.items()
        }
        self._owners: dict[str, Any] = {}
        visited_ids = {*map(id, excluded), *map(id, self.generators.values())}
        unvisited = deque(roots.items())
        while unvisited and len(visited_ids) < MAX_VISITED_OBJECTS:
            path, value = unvisited.popleft()
            if type(value) in _LEAF_TYPES or id(value) in visited_ids:
                continue
            visited_ids.add(id(value))
            if not isinstance(value, _GENERATOR_TYPES):
                self._owners[path] = value
                unvisited += [
                    (f"{path}.{key}", child)
                    for key, child in _get_children(value).items()
                    if type(child) not in _LEAF_TYPES
                ]
            elif not isinstance(value, random.SystemRandom):
                self.generators[path], self._readers[path] = value, _make_state_reader(value)

    def get_states(self) -> GeneratorStates:
        return {name: read_state() for name, read_state in self._readers.items()}

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Set the states. Create a missing generator, which its owner would create on first use."""
        for path, (class_name, state) in states.items():
            owner_path, _, attribute = path.rpartition(".")
            if path in self.generators:
                _set_state(self.generators[path], class_name, state)
            elif hasattr(owner := self._owners.get(owner_path), "__dict__"):
                generator = self.generators[path] = _set_state(None, class_name, state)
                vars(owner)[attribute] = generator
                self._readers[path] = _make_state_reader(generator)

    def get_seeds(self) -> dict[str, int | None]:
        """Return each generator's seed, or None. The global generators share PyTorch's."""
        seeds: dict[str, int | None] = dict.fromkeys(self.generators)
        for name, generator in self.generators.items():
            if isinstance(generator, torch.Generator):
                seeds[name] = generator.initial_seed()
            elif name in GLOBAL_NAMES:
                seeds[name] = torch.initial_seed()
        return seeds

    @contextmanager
    def preserve_states(self) -> Iterator[None]:
        states = self.get_states()
        try:
            yield
        finally:
            self.set_states(states)
