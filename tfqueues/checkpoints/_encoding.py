"""Encodes nested structures of values into an archive.

`NAME/nest.json` contains the structures. None, bools, strings and ordinary numbers are stored as
JSON values, and any other value as a list whose first item is a type tag. Large arrays are stored
in `NAME/array-N.npy`. Small arrays and byte strings are concatenated into "packs",
`NAME/packed-N.npy`, in traversal order.
"""

import dataclasses
import math
import struct
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array, as_host_array
from tfqueues._specs.dtypes import DType
from tfqueues._utils.dataclass_fields import get_fields, is_dataclass_instance
from tfqueues.checkpoints._archive import ArchiveWriter
from tfqueues.checkpoints._dtypes import decode_dtype, encode_dtype
from tfqueues.errors import InvalidArgumentError

MAX_DEPTH = 100
_LARGE_ARRAY_BYTES = 1 << 20
_PACK_BYTES = 1 << 20
_NODE_BYTES = 100  # The approximate memory size of one encoded node.


class _EncodingError(Exception):
    """A value cannot be encoded. `keys` is the path to the value."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.keys: list[Any] = []  # Innermost first.


class TreeWriter:
    """Writes a sequence of nested structures to the members of `archive` under `name`."""

    def __init__(self, archive: ArchiveWriter, name: str) -> None:
        self._archive, self._name = archive, name
        self._root_nodes: list[Any] = []
        self._dtypes: list[Any] = []
        self._dtype_indices: dict[DType, int] = {}
        self._pack: list[bytes] = []
        self._pack_bytes = 0
        self._pack_sizes: list[int] = []
        self._large_array_count = 0
        self._ancestor_ids: set[int] = set()
        self.size = 0
        """The approximate memory, in bytes, of the values after decoding."""

    def add(self, value: Any, root_name: str) -> None:
        """Encode a copy of `value`. After an exception, the archive must be discarded.

        `root_name` starts the key path in error messages.
        """
        try:
            self._root_nodes.extend(self._encode_children(self, [value], [None]))
        except _EncodingError as error:
            keys = [f"[{key!r}]" for key in reversed(error.keys[:-1])]
            key_path = "".join(keys if len(keys) < MAX_DEPTH else [*keys[:8], "..."])
            raise InvalidArgumentError(
                f"Cannot save {root_name}{key_path}: {error.reason}."
            ) from None

    def finish(self) -> None:
        """Write the last pack and `nest.json`."""
        self._write_pack()
        contents = {"dtypes": self._dtypes, "packs": self._pack_sizes, "nests": self._root_nodes}
        self._archive.write_json(f"{self._name}/nest.json", contents)

    def _encode_children(
        self, parent: Any, values: Collection[Any], keys: Iterable[Any]
    ) -> list[Any]:
        ancestor_ids, parent_id = self._ancestor_ids, id(parent)
        if parent_id in ancestor_ids:
            raise _EncodingError("the value contains itself")
        if len(ancestor_ids) > MAX_DEPTH and values:
            raise _EncodingError(
                f"the value is nested more than {MAX_DEPTH} levels deep, or contains itself"
            )
        ancestor_ids.add(parent_id)
        self.size += _NODE_BYTES * len(values)
        nodes: list[Any] = []
        try:
            for value in values:
                encode = _ENCODERS.get(type(value)) or _find_encoder(value)
                nodes.append(encode(self, value))
        except _EncodingError as error:
            error.keys.append(list(keys)[len(nodes)])
            raise
        ancestor_ids.remove(parent_id)
        return nodes

    def _encode_constant(self, value: bool | None) -> Any:
        return value

    def _encode_str(self, value: str) -> Any:
        self.size += len(value)
        return value

    def _encode_int(self, value: int) -> Any:
        # Python limits the length of integers that it converts to and from decimal.
        return value if value.bit_length() <= 64 else ["int", hex(value)]

    def _encode_float(self, value: float) -> Any:
        return value if math.isfinite(value) else ["float", struct.pack(">d", value).hex()]

    def _encode_bytes(self, value: bytes) -> Any:
        self._add_to_pack(value)
        return ["bytes", len(value)]

    def _encode_list(self, value: list[Any]) -> Any:
        return ["list", self._encode_children(value, value, range(len(value)))]

    def _encode_tuple(self, value: tuple[Any, ...]) -> Any:
        return ["tuple", self._encode_children(value, value, range(len(value)))]

    def _encode_named_tuple(self, value: Any) -> Any:
        cls, fields = type(value), value._fields
        items = self._encode_children(value, value, range(len(value)))
        return ["namedtuple", cls.__module__, cls.__qualname__, fields, items]

    def _encode_dataclass(self, value: Any) -> Any:
        cls, fields = type(value), get_fields(value)
        declared_names = [field.name for field in dataclasses.fields(value)]
        items = self._encode_children(value, fields.values(), fields)
        return ["dataclass", cls.__module__, cls.__qualname__, declared_names, list(fields), items]

    def _encode_dict(self, value: Mapping[Any, Any]) -> Any:
        keys = []
        for key in value:
            if type(key) not in (str, int):
                raise _EncodingError(
                    f"the key {key!r} is a {type(key).__name__}, not a str or an int"
                )
            keys.append(key if type(key) is str else self._encode_int(key))
        return ["dict", keys, self._encode_children(value, value.values(), value)]

    def _encode_scalar(self, value: np.generic) -> Any:
        # An array would drop a string's trailing NULs.
        if isinstance(value, str):
            return ["str_", self._encode_str(str.__str__(value))]
        if isinstance(value, bytes):
            return ["bytes_", self._encode_bytes(b"" + value)]
        return ["scalar", self._encode_array(np.asarray(value))]

    def _encode_tensor(self, value: Any) -> Any:
        try:
            array = as_host_array(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise _EncodingError(str(error).rstrip(".")) from error
        node = self._encode_array(array)
        return ["torch", node] if "torch" in _get_library_names(value) else node

    def _encode_array(self, array: Array) -> Any:
        dtype_index = self._dtype_indices.get(array.dtype)
        if dtype_index is None:
            if array.dtype.kind == "O" or array.dtype == np.dtypes.StringDType():
                items = self._encode_children(
                    array, array.ravel().tolist(), _iter_indices(array.shape)
                )
                return ["objects" if array.dtype.kind == "O" else "strings", array.shape, items]
            dtype_index = self._add_dtype(array.dtype)
        if array.nbytes < _LARGE_ARRAY_BYTES:
            self._add_to_pack(array.tobytes())
            return ["packed", dtype_index, array.shape]
        self._archive.write_array(f"{self._name}/array-{self._large_array_count}.npy", array)
        self._large_array_count += 1
        self.size += array.nbytes
        return ["array", dtype_index, array.shape, self._large_array_count - 1]

    def _add_dtype(self, dtype: DType) -> int:
        description = encode_dtype(dtype)
        if dtype.hasobject or decode_dtype(description) != dtype:
            raise _EncodingError(f"the dtype {dtype} is not supported")
        self._dtypes.append(description)
        return self._dtype_indices.setdefault(dtype, len(self._dtypes) - 1)

    def _add_to_pack(self, data: bytes) -> None:
        self._pack.append(data)
        self._pack_bytes += len(data)
        self.size += len(data)
        if self._pack_bytes >= _PACK_BYTES:
            self._write_pack()

    def _write_pack(self) -> None:
        if self._pack_bytes:
            name = f"{self._name}/packed-{len(self._pack_sizes)}.npy"
            self._archive.write_bytes(name, self._pack)
            self._pack_sizes.append(self._pack_bytes)
        self._pack, self._pack_bytes = [], 0


_Encoder = Callable[[TreeWriter, Any], Any]
_ENCODERS: dict[type, _Encoder] = {
    type(None): TreeWriter._encode_constant,
    bool: TreeWriter._encode_constant,
    int: TreeWriter._encode_int,
    float: TreeWriter._encode_float,
    str: TreeWriter._encode_str,
    bytes: TreeWriter._encode_bytes,
    list: TreeWriter._encode_list,
    tuple: TreeWriter._encode_tuple,
    dict: TreeWriter._encode_dict,
    np.ndarray: TreeWriter._encode_array,
}


def _find_encoder(value: Any) -> _Encoder:
    if isinstance(value, np.generic):
        return TreeWriter._encode_scalar
    if isinstance(value, tuple):
        return (
            TreeWriter._encode_named_tuple
            if hasattr(value, "_fields")
            else TreeWriter._encode_tuple
        )
    if isinstance(value, list):
        return TreeWriter._encode_list
    if isinstance(value, Mapping):
        return TreeWriter._encode_dict
    if isinstance(value, np.ndarray) or is_library_tensor(value):
        return TreeWriter._encode_tensor
    if is_dataclass_instance(value):
        return TreeWriter._encode_dataclass
    raise _EncodingError(
        f"its type is {type(value).__name__}. The supported types are dicts, lists, tuples, "
        "dataclasses, None, bools, ints, floats, strings, bytes, NumPy scalars, arrays and tensors"
    )


def is_library_tensor(value: Any) -> bool:
    """Return whether `value` is a tensor of PyTorch, JAX or TensorFlow.

    Other objects with `__array__`, such as data frames, would lose data in a conversion.
    """
    libraries = _get_library_names(value) & {"torch", "jax", "jaxlib", "tensorflow"}
    return bool(libraries) and hasattr(value, "__array__")


def _get_library_names(value: Any) -> set[str]:
    return {str(cls.__module__).partition(".")[0] for cls in type(value).__mro__}


def _iter_indices(shape: tuple[int, ...]) -> Iterable[Any]:
    for index in np.ndindex(shape):
        yield index[0] if len(index) == 1 else index
