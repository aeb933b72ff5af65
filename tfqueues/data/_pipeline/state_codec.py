"""Conversion of an iterator's state to plain data that can be saved without pickle, and back.

Plain data is None, bools, numbers, strings, bytes, lists, tuples and dicts, which `torch.load` also
accepts by default. A value of any other type is encoded as a dict with a tag. Decoding finds only
named tuples, dataclasses and exceptions, among this package's classes and those that the program
has loaded.
"""

import dataclasses
import decimal
import sys
from collections import namedtuple
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tfqueues._specs.conversion import as_host_array
from tfqueues._specs.tree import check_depth
from tfqueues._utils.dataclass_fields import build_dataclass, get_fields
from tfqueues._utils.exceptions import build_exception
from tfqueues._utils.stored_names import find_class
from tfqueues.checkpoints._dtypes import decode_dtype, encode_dtype
from tfqueues.data._pipeline.blocks import ColumnarBlock
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError

_TAG_KEY = "__kind__"
_SCALAR_TYPES = {type(None), bool, float, str}

# A module name and a qualified name.
_ClassName = tuple[str, str]


@dataclasses.dataclass
class EncodedState:
    """A part of a state that was encoded early, while the threads that modify it were paused."""

    data: Any


def encode_state(value: Any, depth: int = 0) -> Any:
    """Return `value` as plain data that shares no mutable object with `value`."""
    cls = type(value)
    if cls is EncodedState:
        return value.data
    if cls in _SCALAR_TYPES:
        return value
    if cls is bytes:  # `torch.load` rejects the pickle of empty bytes.
        return value or _encode_tagged(depth, "bytes")
    if cls is int:
        return value if -(2**63) <= value < 2**63 else _encode_tagged(depth, "int", hex(value))
    check_depth(depth)
    if cls is list or cls is tuple:
        return cls([encode_state(item, depth + 1) for item in value])
    if cls is dict and all(type(key) is str and key != _TAG_KEY for key in value):
        return {key: encode_state(item, depth + 1) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
        return _encode_numpy_value(value, depth)
    return _encode_tagged(depth, *_decompose_value(value, depth))


def _encode_numpy_value(value: Any, depth: int) -> dict[str, Any]:
    if value.dtype.hasobject:
        return _encode_tagged(depth, "objects", value.reshape(-1).tolist(), value.shape)
    # An array would drop a string's trailing NULs.
    if isinstance(value, str):
        return _encode_tagged(depth, "str_", str.__str__(value))
    if isinstance(value, bytes):
        return _encode_tagged(depth, "bytes_", b"" + value)
    array = np.asarray(value)
    parts = encode_dtype(array.dtype), array.shape, array.tobytes() or None
    return {_TAG_KEY: "array" if isinstance(value, np.ndarray) else "scalar", "parts": parts}


def _encode_tagged(depth: int, tag: str, *parts: Any) -> dict[str, Any]:
    return {_TAG_KEY: tag, "parts": encode_state(parts, depth)}


def _decompose_value(value: Any, depth: int) -> tuple[Any, ...]:
    """Return the tag for `value`, followed by the arguments of that tag's decoder."""
    cls = type(value)
    if cls is ColumnarBlock:
        return "columns", value.arrays, value.length
    if isinstance(value, Mapping):
        return "dict", list(value.items())
    if cls is set or cls is frozenset:
        return cls.__name__, list(value)
    if cls is complex:
        return "complex", value.real, value.imag
    if cls is decimal.Decimal:
        return "decimal", str(value)
    if cls is bytearray:
        return "bytearray", bytes(value)
    if isinstance(value, Exception):
        return _decompose_error(value, depth + 1)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", _get_class_name(cls), value._fields, list(value)
    if dataclasses.is_dataclass(value) and find_class(*_get_class_name(cls)) is cls:
        return "dataclass", _get_class_name(cls), get_fields(value)
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch", as_host_array(value)
    raise FailedPreconditionError(
        f"The pipeline holds a {cls.__qualname__}, which a state cannot store. Buffered "
        "elements must consist of arrays, numbers, strings, containers and top-level dataclasses."
    )


def _decompose_error(error: Exception, depth: int) -> tuple[Any, ...]:
    """Decompose `error`, omitting the arguments and attributes that cannot be encoded."""
    args: tuple[Any, ...] = (str(error),)
    with suppress(FailedPreconditionError):
        encode_state(error.args, depth)
        args = error.args
    attributes = {}
    for name, value in vars(error).items():
        with suppress(FailedPreconditionError):
            encode_state(value, depth)
            attributes[name] = value
    if isinstance(error, OSError) and error.filename is not None:
        args = (error.errno, error.strerror, str(error.filename))
    return "error", [_get_class_name(cls) for cls in type(error).__mro__], args, attributes


def _get_class_name(cls: type) -> _ClassName:
    return cls.__module__, cls.__qualname__


def decode_state(value: Any) -> Any:
    """Invert `encode_state`. The result shares no mutable object with `value`."""
    if isinstance(value, list | tuple):
        return type(value)(map(decode_state, value))
    if isinstance(value, dict):
        if _TAG_KEY in value:
            return _DECODERS[value[_TAG_KEY]](*decode_state(value["parts"]))
        return {key: decode_state(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


def _decode_array(dtype_description: Any, shape: tuple[int, ...], data: bytes | None) -> Any:
    return np.ndarray(shape, decode_dtype(dtype_description), bytearray(memoryview(data or b"")))


def _decode_error(
    mro_names: list[_ClassName], args: tuple[Any, ...], attributes: dict[str, Any]
) -> Exception:
    """Return an instance of the first exception class in `mro_names` that this process has."""
    classes = (find_class(*name) for name in mro_names)
    error_type: type[Exception] = next(
        cls for cls in classes if cls is not None and issubclass(cls, Exception)
    )
    return build_exception(error_type, args, attributes)


def _decode_named_tuple(name: _ClassName, field_names: tuple[str, ...], items: list[Any]) -> Any:
    # mypy accepts a direct call of `namedtuple` only with literal arguments.
    cls, make_class = find_class(*name), namedtuple
    if getattr(cls, "_fields", None) != tuple(field_names):
        cls = make_class(name[1].rpartition(".")[2], field_names, rename=True)
    return tuple.__new__(cls, items)


def _decode_dataclass(name: _ClassName, items: dict[str, Any]) -> Any:
    cls = find_class(*name)
    is_compatible = dataclasses.is_dataclass(cls) and all(
        not field.init or field.name in items for field in dataclasses.fields(cls)
    )
    if not is_compatible:
        raise InvalidArgumentError(
            f"The state contains the dataclass {'.'.join(name)} with the fields {list(items)}, "
            "which is not defined in this process."
        )
    return build_dataclass(cls, items, items.values())


_DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "bytes": lambda: b"",
    "str_": np.str_,
    "bytes_": np.bytes_,
    "array": _decode_array,
    "scalar": lambda *parts: _decode_array(*parts)[()],
    "objects": lambda items, shape: np.fromiter(items, object, len(items)).reshape(shape),
    "columns": ColumnarBlock,
    "dict": dict,
    "set": set,
    "frozenset": frozenset,
    "complex": complex,
    "decimal": decimal.Decimal,
    "bytearray": lambda data: bytearray(memoryview(data)),
    "error": _decode_error,
    "namedtuple": _decode_named_tuple,
    "dataclass": _decode_dataclass,
    "torch": lambda array: sys.modules["torch"].from_numpy(array),
}
