"""Stages that process one element at a time: `filter`, `take_while`, `scan` and `unique`."""

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tfqueues._specs.conversion import as_host_array, is_tensor
from tfqueues.data._pipeline.blocks import ElementBlock, copy_element
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import (
    Cursor,
    ReadResult,
    Transform,
    TransformCursor,
    add_stage_note,
)


def call_with_element(fn: Callable[..., Any], element: Any) -> Any:
    """Call `fn` on `element`. As in tf.data, a plain tuple is unpacked into arguments."""
    return fn(*element) if type(element) is tuple else fn(element)


class ElementwiseCursor(TransformCursor):
    """Base class of the cursors that produce any number of outputs for each input element."""

    state_attributes: ClassVar[tuple[str, ...]] = ("input", "done")

    def __init__(self, stage: Transform, context: Context) -> None:
        super().__init__(stage, context)
        self.name = stage.name
        self.done = False
        """Set by `process_element` to stop reading the input."""

    def process_element(self, element: Any, results: list[Any]) -> None:
        """Append the outputs for `element` to `results`."""
        raise NotImplementedError

    def flush_outputs(self) -> ElementBlock:
        """Return buffered outputs after the input has ended. It is called until it returns none."""
        return []

    def get_read_size(self, limit: int) -> int:
        """Return the number of input elements to read in order to produce `limit` outputs."""
        return limit

    def read(self, limit: int) -> ReadResult:
        results: list[Any] = []
        parts: list[ElementBlock | Exception] = []
        process_element = self.process_element
        while not (results or parts or self.done):
            first_index = self.input.position
            block = self.input.read_small_block(self.get_read_size(limit))
            if not block:
                return self.flush_outputs()
            for index, element in enumerate(block, first_index):
                try:
                    process_element(element, results)
                except Exception as error:
                    parts += results, add_stage_note(error, self.name, index)
                    results = []
                if self.done:
                    break
        return (*parts, results) if parts else results


@dataclass(frozen=True, eq=False)
class Filter(Transform):
    kind = "filter"
    selects_by_value = True
    shardable = True
    fn: Callable[..., Any]

    def open(self, context: Context) -> Cursor:
        return FilterCursor(self, context)


class FilterCursor(ElementwiseCursor):
    def __init__(self, stage: Filter, context: Context) -> None:
        super().__init__(stage, context)
        self.fn = stage.fn

    def process_element(self, element: Any, results: list[Any]) -> None:
        if call_with_element(self.fn, element):
            results.append(element)


class TakeWhile(Filter):
    kind = "take_while"
    shardable = False

    def open(self, context: Context) -> Cursor:
        return TakeWhileCursor(self, context)


class TakeWhileCursor(FilterCursor):
    def get_read_size(self, limit: int) -> int:
        # Elements after the last one may be expensive, or may belong to another consumer.
        return 1

    def process_element(self, element: Any, results: list[Any]) -> None:
        if call_with_element(self.fn, element):
            results.append(element)
        else:
            self.done = True


@dataclass(frozen=True, eq=False)
class Scan(Transform):
    kind = "scan"
    initial_state: Any
    fn: Callable[[Any, Any], tuple[Any, Any]]

    def open(self, context: Context) -> Cursor:
        return ScanCursor(self, context)

    def cardinality(self) -> int:
        return self.input.cardinality()


class ScanCursor(ElementwiseCursor):
    state_attributes = ("input", "scan_state")
    state_keys: ClassVar[Mapping[str, str]] = {"scan_state": "carried"}

    def __init__(self, stage: Scan, context: Context) -> None:
        super().__init__(stage, context)
        self.fn = stage.fn
        self.scan_state = copy.deepcopy(stage.initial_state)

    def process_element(self, element: Any, results: list[Any]) -> None:
        pair = self.fn(self.scan_state, element)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"scan_func must return (new_state, output), got {pair!r}.")
        self.scan_state = pair[0]
        # The output is often the state itself, which the next call may modify in place.
        results.append(copy_element(pair[1]))


def as_key(value: Any) -> Hashable:
    """Return a hashable key that is equal for equal Python and NumPy values."""
    if isinstance(value, np.generic):
        return value.item()  # type: ignore[no-any-return]
    if isinstance(value, tuple | list):
        return tuple(map(as_key, value))
    if isinstance(value, dict):
        return frozenset((key, as_key(item)) for key, item in value.items())
    if is_tensor(value):
        return as_key(as_host_array(value).tolist())
    hash(value)  # Raises TypeError for an unhashable value.
    return value  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Unique(Transform):
    kind = "unique"
    selects_by_value = True

    def open(self, context: Context) -> Cursor:
        return UniqueCursor(self, context)


class UniqueCursor(ElementwiseCursor):
    state_attributes = ("input", "seen_keys")
    state_keys: ClassVar[Mapping[str, str]] = {"seen_keys": "seen"}

    def __init__(self, stage: Unique, context: Context) -> None:
        super().__init__(stage, context)
        self.seen_keys: set[Hashable] = set()

    def process_element(self, element: Any, results: list[Any]) -> None:
        key = as_key(element)
        if key not in self.seen_keys:
            self.seen_keys.add(key)
            results.append(element)
