"""Reseeds every random generator that a worker process received as a copy."""

import ctypes
import functools
import gc
import hashlib
import importlib.util
import itertools
import logging
import random
import re
import sys
import types
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np

from tfqueues._transport.pickling import Encoder

# `find_generators` reads this many items of each container, and this many objects in total.
_MAX_SEARCHED_ITEMS = 256
_MAX_SEARCHED_OBJECTS = 4000
# Matched by name, since an environment may also use the packages of the user or of the system.
_PACKAGE_DIRECTORY_PATTERN = re.compile("/(site|dist)-packages/")
_ATOMIC_TYPES = frozenset([int, float, complex, bool, str, bytes, type(None), np.ndarray])
# The size of the 624 words at the start of the state of NumPy's `MT19937`.
_MT19937_KEY_BYTES = 2496


def _as_generator(value: object) -> Any:
    """Return the object that holds the random state of `value`, or None if it has none."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator
    torch_type = getattr(sys.modules.get("torch"), "Generator", ())
    generator_types = np.random.BitGenerator, np.random.RandomState, random.Random, torch_type
    return value if isinstance(value, generator_types) else None


class GeneratorCollectingPickler(Encoder):
    """Collects the generators that it pickles, and the modules that may have more as globals."""

    def __init__(self) -> None:
        super().__init__()
        self.generators: list[Any] = []
        self.module_names: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType | type):
            self.module_names.add(value.__module__)
        elif isinstance(value, types.ModuleType):
            self.module_names.add(value.__name__)
        elif _as_generator(value) is value:
            self.generators.append(value)
        return super().reducer_override(value)


def find_generators(roots: list[Any]) -> tuple[list[Any], set[str]]:
    """Return what a `GeneratorCollectingPickler` collects, for objects that need not pickle.

    The search is breadth-first, and reads only the first items of a long container.
    """
    generators, module_names = [], set()
    values, visited_ids = list(roots), set(map(id, roots))
    root_ids = visited_ids | set(map(id, map(type, roots)))
    for value in itertools.islice(values, _MAX_SEARCHED_OBJECTS):
        if (generator := _as_generator(value)) is not None:
            generators.append(generator)
            continue
        if isinstance(value, types.ModuleType):
            module_names.add(value.__name__)
            continue
        has_own_module = isinstance(value, types.FunctionType | type)
        module_names.add(str((value if has_own_module else type(value)).__module__))
        for referent in _list_referents(value, id(value) in root_ids):
            if type(referent) not in _ATOMIC_TYPES and id(referent) not in visited_ids:
                visited_ids.add(id(referent))
                values.append(referent)
    return generators, module_names


def _list_referents(value: Any, is_root: bool) -> Iterable[Any]:
    """Code from installed packages is searched only as a root, since it refers to so much else."""
    if isinstance(value, types.FunctionType | type):
        path = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
        is_searched = not _is_library(str(value.__module__)) and (
            is_root or not _PACKAGE_DIRECTORY_PATTERN.search(path)
        )
        if isinstance(value, type):
            return (*vars(value).values(), value.__bases__) if is_searched else ()
        used_globals = map(value.__globals__.get, value.__code__.co_names if is_searched else ())
        return value.__closure__, value.__defaults__, *used_globals
    if type(value) in (list, tuple, dict, set):
        items = value.values() if type(value) is dict else value
        return list(itertools.islice(items, _MAX_SEARCHED_ITEMS))
    if isinstance(value, types.FrameType | logging.Logger):
        return ()
    return gc.get_referents(value)[:_MAX_SEARCHED_ITEMS]


def _is_library(module_name: str) -> bool:
    """Return whether the globals of this module hold no generator of the user."""
    package = module_name.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("numpy", "torch", "tfqueues")


class _TorchImportSeeder:
    """An import hook that applies `seed` to PyTorch's generator as soon as PyTorch is imported."""

    def __init__(self) -> None:
        self.seed = 0
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute_module = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                del spec.loader.exec_module
                execute_module(module)
                module.default_generator.manual_seed(self.seed)

            spec.loader.exec_module = execute_and_seed
        return spec  # type: ignore[no-any-return]


_torch_import_seeder = _TorchImportSeeder()


def _seed_torch(seed: int) -> None:
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        return
    _torch_import_seeder.seed = seed
    if _torch_import_seeder not in sys.meta_path:
        sys.meta_path.insert(0, _torch_import_seeder)


@functools.lru_cache(1)
def _view_mt19937_key(generator: Any) -> Any:
    """Return the memory of the key of `generator`, or None unless that is an `MT19937`.

    NumPy documents `state_address` but not the layout, so the result is also None unless the memory
    equals the key of the public `state`.
    """
    if type(generator) is not np.random.MT19937:
        return None
    memory = (ctypes.c_char * _MT19937_KEY_BYTES).from_address(generator.ctypes.state_address)
    return memory if memory.raw == generator.state["state"]["key"].tobytes() else None


class GeneratorSeeder:
    """Seeds the global generators, `pickled_generators`, and those in the modules' globals."""

    def __init__(self, pickled_generators: list[Any], module_names: Iterable[str]) -> None:
        generators = list(pickled_generators)
        for name in sorted(filter(None, module_names)):
            if not _is_library(name) and (module := sys.modules.get(name)):
                generators += filter(None, map(_as_generator, list(vars(module).values())))
        self._generators = list({id(generator): generator for generator in generators}.values())

    def seed_generators(self, key: object, writes_numpy_state: bool = False) -> None:
        """Derive a distinct seed for each generator from `repr(key)`.

        With equal seeds, NumPy and `random` would draw the same numbers. `writes_numpy_state`
        avoids NumPy's slow validation of a seed array. It changes NumPy's numbers for `key`, so it
        is unsuitable for items, whose numbers must equal those of version 0.1 after a resume.
        """
        seed_bytes = 16 * (3 + len(self._generators))
        key_hash = hashlib.shake_128(repr(key).encode())
        bit_generator = np.random.mtrand.get_bit_generator()
        if writes_numpy_state and (state := _view_mt19937_key(bit_generator)):
            digest = key_hash.digest(seed_bytes + _MT19937_KEY_BYTES)
            np.random.seed(0)  # This resets the position and the cached normal deviate.
            state.raw = digest[seed_bytes:]
        else:
            digest = key_hash.digest(seed_bytes)
            np.random.seed(np.frombuffer(digest, np.uint32, 4))
            # `seed` discards the cached normal deviate only for an `MT19937`.
            np.random.mtrand.set_bit_generator(bit_generator)
        random.seed(int.from_bytes(digest[16:32]))
        _seed_torch(int.from_bytes(digest[32:40]))
        for index, generator in enumerate(self._generators, 3):
            _seed_generator(generator, int.from_bytes(digest[16 * index : 16 * (index + 1)]))


def _seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.__init__(seed)  # type: ignore[misc]
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(
            np.random.RandomState(type(generator._bit_generator)(seed)).get_state(False)
        )
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed >> 64)
