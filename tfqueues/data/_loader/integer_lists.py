"""Speeds up `torch.tensor` on lists of integers, such as tokens, in a worker's custom collator.

PyTorch tests each element against every type that it supports, which is most of the time of such a
collator. Import this module only if PyTorch is in use.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from tfqueues._specs.conversion import Array
from tfqueues.data._kernels.collate import convert_number_list

# The mode delays each PyTorch call by about the time that it saves on this many integers.
MIN_INTEGERS_PER_CALL = 32


def _convert_integers(values: Any) -> Array | None:
    """Return an array if `values` is a list of ints, or a list of such lists of one length."""
    if type(values) is not list or not values:
        return None
    is_matrix = type(values[0]) is list
    rows = []
    for row in values if is_matrix else [values]:
        array = convert_number_list(row) if _is_integer_list(row) else None
        if array is None or (is_matrix and len(row) != len(values[0])):
            return None
        rows.append(array)
    return np.array(rows) if is_matrix else rows[0]


def _is_integer_list(value: Any) -> bool:
    """Return whether `value` is a list that starts with an int."""
    return type(value) is list and bool(value) and type(value[0]) is int


def _has_integer_lists(items: Any) -> bool:
    item = items[0] if type(items) is list and items else None
    fields = item.values() if isinstance(item, dict) else item if isinstance(item, tuple) else ()
    return any(map(_is_integer_list, [item, *fields]))


class _ConversionMode(TorchFunctionMode):  # type: ignore[misc]
    """Passes `torch.tensor` an array in place of a list, and counts the calls and the integers."""

    call_count = integer_count = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.call_count += 1
        kwargs = kwargs or {}
        # For another dtype, PyTorch checks the range of a list's elements, but not an array's.
        is_int64 = function is torch.tensor and kwargs.get("dtype") in (None, torch.int64)
        if is_int64 and args and (array := _convert_integers(args[0])) is not None:
            self.integer_count += array.size
            args = array, *args[1:]
        return function(*args, **kwargs)


class IntegerListCollator:
    """Calls `collate_fn` under a `TorchFunctionMode`, for as long as that saves time.

    It is only for a worker process, because it registers a global hook during each call.
    """

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn, self._mode = collate_fn, _ConversionMode()

    def __call__(self, items: Any) -> Any:
        mode = self._mode
        is_faster = mode.integer_count >= MIN_INTEGERS_PER_CALL * mode.call_count
        if not (is_faster and _has_integer_lists(items)) or torch._C._len_torch_function_stack():
            return self._collate_fn(items)
        with ExitStack() as stack:

            def exit_mode(*_: Any) -> None:
                # Under any mode, transformer layers use other kernels, which round differently.
                if torch.overrides._get_current_function_mode() is mode:
                    stack.close()

            stack.enter_context(register_module_forward_pre_hook(exit_mode))
            stack.enter_context(mode)
            return self._collate_fn(items)
