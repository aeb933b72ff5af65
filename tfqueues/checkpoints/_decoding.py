"""Decodes the nested structures that `_encoding` writes. A file cannot cause code to run."""

import collections
import dataclasses
import functools
import importlib
import importlib.util
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import is_from_ml_dtypes
from tfqueues._utils.dataclass_fields import build_dataclass
from tfqueues._utils.stored_names import find_class
from tfqueues.checkpoints._archive import ArchiveReader
from tfqueues.checkpoints._dtypes import decode_dtype


def read_trees(archive: ArchiveReader, name: str) -> list[Any]:
    """Return the values that were added to the `TreeWriter` named `name`."""
    contents = archive.read_json(f"{name}/nest.json")
    return _TreeReader(archive, name, contents).decode_nodes(contents["nests"])


class _TreeReader:
    """Decodes the nodes of one `nest.json`. Packed values must be decoded in stored order."""

    def __init__(self, archive: ArchiveReader, name: str, contents: dict[str, Any]) -> None:
        self._archive, self._name = archive, name
        self._dtypes = list(map(decode_dtype, contents["dtypes"]))
        self._pack_sizes = contents["packs"]
        self._pack = np.empty(0, np.uint8).data
        self._pack_index = self._offset = 0

    def decode_nodes(self, nodes: list[Any]) -> list[Any]:
        return [
            _DECODERS[node[0]](self, *node[1:]) if type(node) is list else node for node in nodes
        ]

    def _decode_node(self, node: Any) -> Any:
        return _DECODERS[node[0]](self, *node[1:])

    def _read_packed_bytes(self, size: int) -> memoryview:
        if size and self._offset == len(self._pack):
            name = f"{self._name}/packed-{self._pack_index}.npy"
            shape = (self._pack_sizes[self._pack_index],)
            self._pack = self._archive.read_array(name, np.dtype(np.uint8), shape).data
            self._pack_index, self._offset = self._pack_index + 1, 0
        start, self._offset = self._offset, self._offset + size
        if not start <= self._offset <= len(self._pack):
            raise ValueError("a packed value extends beyond the end of its pack")
        return self._pack[start : self._offset]

    def _decode_packed_array(self, dtype_index: int, shape: list[int]) -> Array:
        dtype = self._dtypes[dtype_index]
        data = self._read_packed_bytes(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, data).copy()

    def _decode_large_array(self, dtype_index: int, shape: list[int], index: int) -> Array:
        name = f"{self._name}/array-{index}.npy"
        return self._archive.read_array(name, self._dtypes[dtype_index], tuple(shape))

    def _decode_object_array(self, shape: list[int], nodes: list[Any]) -> Array:
        return np.fromiter(self.decode_nodes(nodes), object, len(nodes)).reshape(shape)

    def _decode_dict(self, keys: list[Any], nodes: list[Any]) -> dict[Any, Any]:
        return dict(zip(self.decode_nodes(keys), self.decode_nodes(nodes), strict=True))

    def _decode_named_tuple(
        self, module: str, name: str, fields: list[str], nodes: list[Any]
    ) -> Any:
        cls = find_class(module, name)
        is_tuple = cls is not None and issubclass(cls, tuple)
        if not is_tuple or getattr(cls, "_fields", None) != tuple(fields):
            cls = _make_substitute_named_tuple(name.rpartition(".")[2], tuple(fields))
        return tuple.__new__(cls, self.decode_nodes(nodes))

    def _decode_dataclass(
        self, module: str, name: str, declared_names: list[str], names: list[str], nodes: list[Any]
    ) -> Any:
        cls = find_class(module, name)
        is_dataclass = cls is not None and dataclasses.is_dataclass(cls)
        if not is_dataclass or [field.name for field in dataclasses.fields(cls)] != declared_names:
            cls = _make_substitute_dataclass(name.rpartition(".")[2], tuple(declared_names))
        return build_dataclass(cls, names, self.decode_nodes(nodes))

    def _decode_torch_tensor(self, node: Any) -> Any:
        array = self._decode_node(node)
        if importlib.util.find_spec("torch") is None:
            return array
        torch = importlib.import_module("torch")
        if not is_from_ml_dtypes(array.dtype):
            return torch.from_numpy(array)
        integer_tensor = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return integer_tensor.view(getattr(torch, array.dtype.name))


@functools.lru_cache(256)
def _make_substitute_dataclass(name: str, field_names: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass(name, field_names)


@functools.lru_cache(256)
def _make_substitute_named_tuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields, rename=True)


_DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda _, digits: int(digits, 16),
    "float": lambda _, bits: struct.unpack(">d", int(bits, 16).to_bytes(8))[0],
    "bytes": lambda reader, size: bytes(reader._read_packed_bytes(size)),
    "list": _TreeReader.decode_nodes,
    "tuple": lambda reader, nodes: tuple(reader.decode_nodes(nodes)),
    "namedtuple": _TreeReader._decode_named_tuple,
    "dataclass": _TreeReader._decode_dataclass,
    "dict": _TreeReader._decode_dict,
    "str_": lambda _, text: np.str_(text),
    "bytes_": lambda reader, node: np.bytes_(reader._decode_node(node)),
    "scalar": lambda reader, node: reader._decode_node(node)[()],
    "packed": _TreeReader._decode_packed_array,
    "array": _TreeReader._decode_large_array,
    "objects": _TreeReader._decode_object_array,
    "strings": lambda reader, *arguments: reader._decode_object_array(*arguments).astype(
        np.dtypes.StringDType()
    ),
    "torch": _TreeReader._decode_torch_tensor,
}
