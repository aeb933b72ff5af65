"""Converts a state to data that `torch.load` reads with `weights_only=True`, and back."""

from collections import OrderedDict, deque
from typing import Any

import numpy as np
import torch

# The key that identifies the original type of a converted value.
_TYPE_KEY = "__tfqueues_type__"
_SCALAR_TYPES = frozenset([int, float, bool, str, type(None)])
_COLLECTION_TYPES: dict[str, Any] = {"set": set, "frozenset": frozenset, "bytes": bytes}


def to_plain_data(value: Any) -> Any:
    """Return a deep copy of `value`. Raise `TypeError` if it contains an unsupported type."""
    cls = type(value)
    if cls in _SCALAR_TYPES or (cls is bytes and value):
        return value
    if cls is dict or cls is OrderedDict:
        return cls({to_plain_data(key): to_plain_data(item) for key, item in value.items()})
    if cls is list or cls is tuple:
        is_flat = _SCALAR_TYPES.issuperset(map(type, value))
        return cls(value if is_flat else map(to_plain_data, value))
    if cls is torch.Tensor:
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        contents = value.dtype.str, value.shape, to_plain_data(value.tobytes())
        return {_TYPE_KEY: "array" if cls is np.ndarray else "scalar", "contents": contents}
    if cls is deque:
        return {_TYPE_KEY: "deque", "contents": (to_plain_data(list(value)), value.maxlen)}
    if cls in _COLLECTION_TYPES.values():
        return {_TYPE_KEY: cls.__name__, "contents": to_plain_data(list(value))}
    raise TypeError(f"A state cannot hold a value of type {cls.__name__}.")


def from_plain_data(data: Any) -> Any:
    """Return a deep copy of the value that `to_plain_data` converted."""
    if type(data) in (list, tuple):
        return type(data)(map(from_plain_data, data))
    if isinstance(data, torch.Tensor):
        return data.clone()
    if not isinstance(data, dict):
        return data
    if (type_name := data.get(_TYPE_KEY)) is None:
        return type(data)({key: from_plain_data(item) for key, item in data.items()})
    contents = from_plain_data(data["contents"])
    if type_name in _COLLECTION_TYPES:
        return _COLLECTION_TYPES[type_name](contents)
    if type_name == "deque":
        return deque(*contents)
    dtype, shape, raw_bytes = contents
    array = np.frombuffer(raw_bytes, dtype).reshape(shape).copy()
    return array if type_name == "array" else array[()]
