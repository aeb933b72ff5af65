"""Serializing Python and NumPy values as Examples and SequenceExamples."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tfqueues._specs.conversion import as_host_array, is_tensor
from tfqueues._specs.dtypes import DTypeFamily, get_dtype_family
from tfqueues._specs.shapes import MAX_RANK
from tfqueues.errors import InvalidArgumentError
from tfqueues.records._example_parser import FEATURE_LISTS_FIELD, FEATURES_FIELD
from tfqueues.records._features import FeatureKind
from tfqueues.records._kernels.example import encode_fields, encode_map_entry, try_encode_feature

_KIND_BY_FAMILY = {
    DTypeFamily.BOOL: FeatureKind.INT64,
    DTypeFamily.INTEGER: FeatureKind.INT64,
    DTypeFamily.FLOAT: FeatureKind.FLOAT,
}


def serialize_example(features: Mapping[str, Any]) -> bytes:
    """Serialize a dict of values as an Example.

    Strings become a bytes list, integers and bools an int64 list, and floats a float32 list. Equal
    dicts produce equal bytes.

    Args:
        features: A dict from each name to a scalar, a list or a tensor. Values are flattened.

    Returns:
        The serialized Example.

    Raises:
        TypeError: If a name is not a string, or a value has an unsupported type.
        InvalidArgumentError: If a value is ragged, cyclic or outside the range of int64.
    """
    return _encode_map(FEATURES_FIELD, features, _encode_feature)


def serialize_sequence_example(
    context: Mapping[str, Any] | None = None,
    feature_lists: Mapping[str, Iterable[Any]] | None = None,
) -> bytes:
    """Serialize a context and feature lists as a SequenceExample.

    Args:
        context: A dict of values, as for `serialize_example`, or None.
        feature_lists: A dict from each name to an iterable of steps, or None. Each step is a value
            as for `serialize_example`.

    Returns:
        The serialized SequenceExample.

    Raises:
        TypeError: If a name is not a string, a feature list is not an iterable of steps, or a value
            has an unsupported type.
        InvalidArgumentError: If a value is ragged, cyclic or outside the range of int64.
    """
    encoded_context = b"" if context is None else serialize_example(context)
    return encoded_context + (
        b""
        if feature_lists is None
        else _encode_map(FEATURE_LISTS_FIELD, feature_lists, _encode_feature_list)
    )


def _encode_map(
    field_number: int, values: Mapping[str, Any], encode: Callable[[Any, str], bytes]
) -> bytes:
    if not isinstance(values, dict | Mapping) or not all(isinstance(name, str) for name in values):
        raise TypeError(f"Expected a dict with a str for each name, got {values!r:.200}.")
    # The names are sorted, so that equal dicts produce equal bytes.
    entries = tuple(
        [encode_map_entry(name.encode(), encode(values[name], name)) for name in sorted(values)]
    )
    return encode_fields(field_number, (encode_fields(1, entries),))


def _encode_feature_list(steps: Any, name: str) -> bytes:
    if isinstance(steps, str | bytes | Mapping) or not isinstance(steps, Iterable):
        raise TypeError(f"Feature list {name!r}: expected steps, got {type(steps).__name__}.")
    steps = as_host_array(steps) if is_tensor(steps) else list(steps)
    # All steps use one kind, so that a list such as [0, 0.5] can be parsed.
    kind = _infer_kind(steps, name)
    return encode_fields(1, tuple([_encode_as_kind(step, kind, name) for step in steps]))


def _encode_feature(value: Any, name: str) -> bytes:
    return (
        try_encode_feature(value)
        or _try_encode_common_value(value)
        or _encode_as_kind(value, _infer_kind(value, name), name)
    )


def _try_encode_common_value(value: Any) -> bytes | None:
    """Encode a common value without the general conversion, which is ten times slower."""
    if isinstance(value, np.generic):
        return try_encode_feature(value.item()) if value.dtype.kind in "iuf" else None
    if type(value) is str and value.isascii():
        return try_encode_feature(value.encode())
    item_types = set(map(type, value)) if type(value) is list else None
    if item_types == {int}:
        return (
            try_encode_feature(np.array(value))
            if -(2**63) <= min(value) <= max(value) < 2**63
            else None
        )
    if item_types == {float}:
        return try_encode_feature(np.frombuffer(array("f", value), np.float32))
    return _encode_bytes_feature(value) if item_types == {bytes} else None


def _encode_bytes_feature(values: Iterable[bytes]) -> bytes:
    return encode_fields(FeatureKind.BYTES, (encode_fields(1, tuple(values)),))


def _encode_as_kind(value: Any, kind: FeatureKind | None, name: str) -> bytes:
    if kind is None:
        return b""
    values = kind.convert(value, f"Feature {name!r}")
    if kind is FeatureKind.BYTES:
        return _encode_bytes_feature(values.flat)
    encoded = try_encode_feature(np.require(values, requirements=["C", "A"]))
    assert encoded is not None
    return encoded


def _infer_kind(value: Any, name: str, depth: int = 0) -> FeatureKind | None:
    """Return the kind of list that stores `value`, or None for an empty list.

    For an unsupported value, the result is a kind whose conversion rejects the value.
    """
    if isinstance(value, str | bytes | bytearray | memoryview):
        return FeatureKind.BYTES
    if is_tensor(value):
        tensor = as_host_array(value)
        if tensor.dtype.kind in "SUT" or (tensor.dtype.hasobject and not tensor.size):
            return FeatureKind.BYTES
        if tensor.dtype.kind != "O":
            return _KIND_BY_FAMILY.get(get_dtype_family(tensor.dtype), FeatureKind.FLOAT)
        value = tensor.reshape(-1).tolist()
    if not isinstance(value, list | tuple):
        return FeatureKind.INT64 if isinstance(value, int) else FeatureKind.FLOAT
    if depth > MAX_RANK:
        raise InvalidArgumentError(
            f"Feature {name!r}: the value contains itself, or has over {MAX_RANK + 1} dimensions."
        )
    # For each built-in scalar type, checking one item is sufficient.
    items = {
        type(item) if type(item) in (int, float, bytes, str) else id(item): item for item in value
    }
    kinds = (_infer_kind(item, name, depth + 1) for item in items.values())
    return min(filter(None, kinds), default=None)
