"""The formats of requests: how a request is validated and copied, and how a batch is gathered."""

from __future__ import annotations

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.cuda_tensors import (
    record_cuda_events,
    wait_for_cuda_events,
)
from cython.cimports.tfqueues._kernels.storage.layout import TreeLayout
from cython.cimports.tfqueues._kernels.storage.memory import copy_array, new_array

from tfqueues._specs.structure import MAX_DEPTH
from tfqueues._utils.dataclass_fields import get_fields, is_dataclass_instance
from tfqueues.errors import InvalidArgumentError

cnp.import_array()

MAX_CACHED_SIGNATURES = cython.declare(cython.Py_ssize_t, 256)
MAX_INLINE_BYTES = cython.declare(cython.Py_ssize_t, 4096)
AMBIGUOUS_FIELDS_ADVICE = 'Name the fields that vary in length, as in pad=["ids", "mask"]'


@cython.cclass
class RequestToken:
    """One row of a future batch, with which its submitter can withdraw it."""

    def __cinit__(self) -> None:
        self.deadline = INFINITY


@cython.cclass
class RequestFormat:
    """The structure, dtypes and shapes that the requests of one batch share."""

    def __init__(
        self, spec: object, padding: object, options: object, has_shared_length: object
    ) -> None:
        self.tree = TreeLayout(spec.structure, spec.display_name)
        self.is_single = spec.structure.container is None
        columns: list = []
        length_axes: list = []
        for component, fill_value in zip(spec.components, padding.fill_values, strict=True):
            columns.append(Column(component, fill_value, padding.multiple, object()))
            length_axes.append(component.unknown_axes[0] if component.unknown_axes else -1)
        self.columns, self.length_axes = tuple(columns), tuple(length_axes)
        self.has_length, self.has_shared_length = max(length_axes) >= 0, has_shared_length
        self.multiple, self.max_size = padding.multiple, options.size
        self.max_tokens, self.max_padding = options.tokens, options.max_padding
        self.boundaries, self.batch_sizes = options.boundaries, options.batch_sizes
        self.pads_left, self.pads_to_bucket = options.pads_left, options.pads_to_bucket
        self.concatenates = options.concatenates
        self.measures_first_component = options.measures_first_component
        self.is_sorted = self.has_length and options.sorts_by_length

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def store_inputs(self, token: RequestToken, value: object) -> cython.int:
        """Validate `value`, and store a copy of it in `token`."""
        if self.is_single:
            inputs = _copy_component(cython.cast(Column, self.columns[0]), value)
        else:
            inputs = list(self.tree.flatten(value))
            for index in range(len(self.columns)):
                inputs[index] = _copy_component(self.columns[index], inputs[index])
        if self.has_length:
            self.measure_inputs(token, inputs)
        token.inputs, token.format = inputs, self
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def measure_inputs(self, token: RequestToken, inputs: object) -> cython.int:
        """Set the lengths of `token`, or raise if no batch could hold it."""
        size: cython.Py_ssize_t = -1
        longest: Column = None
        for index in range(len(self.columns)):
            axis: cython.int = self.length_axes[index]
            if axis < 0:
                continue
            length: cython.Py_ssize_t = cnp.PyArray_DIM(
                inputs if self.is_single else inputs[index], axis
            )
            if size < 0:
                token.length = length
            elif self.has_shared_length and length != size:
                problem = (
                    f"the length {length} differs from the length {size} of component "
                    f"{longest.component.label}. {AMBIGUOUS_FIELDS_ADVICE}"
                )
                raise InvalidArgumentError(self.columns[index].component.format_error(problem))
            if size < 0 or (length > size and not self.measures_first_component):
                size, longest = length, self.columns[index]
        if self.pads_to_bucket and self.get_bucket_index(size) == len(self.boundaries) > 0:
            problem = f"the length {size} exceeds the last of buckets={list(self.boundaries)}"
        elif self.get_max_rows(size) == 0:
            problem = f"the length {size} exceeds max_tokens={self.max_tokens} after padding"
        else:
            token.size = size
            return 0
        raise InvalidArgumentError(longest.component.format_error(problem))

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_bucket_index(self, size: cython.Py_ssize_t) -> cython.Py_ssize_t:
        index: cython.Py_ssize_t = 0
        while index < len(self.boundaries) and size > cython.cast(
            cython.Py_ssize_t, self.boundaries[index]
        ):
            index += 1
        return index

    @cython.ccall
    @cython.exceptval(check=False)
    def get_padded_length(self, size: cython.Py_ssize_t) -> cython.Py_ssize_t:
        """Return the length of a batch whose longest request has the length `size`."""
        if self.pads_to_bucket:
            index: cython.Py_ssize_t = self.get_bucket_index(size)
            if index < len(self.boundaries):
                size = self.boundaries[index]
            else:
                size = _round_up_to_power_of_two(size)
        return (size + self.multiple - 1) // self.multiple * self.multiple

    @cython.ccall
    @cython.exceptval(check=False)
    def get_max_rows(self, size: cython.Py_ssize_t) -> cython.Py_ssize_t:
        """Return the row limit of a padded batch whose longest request has the length `size`."""
        row_limit: cython.Py_ssize_t = self.max_size
        if size:
            row_limit = min(row_limit, self.max_tokens // self.get_padded_length(size))
        for index in range(len(self.batch_sizes) - 1, -1, -1):
            batch_size: cython.Py_ssize_t = self.batch_sizes[index]
            if batch_size <= row_limit:
                return batch_size
        return 0 if self.batch_sizes else row_limit

    def gather_batch(self, tokens: list) -> object:
        """Return a new batch with a row for each of `tokens`."""
        leaves: list = []
        for index in range(len(self.columns)):
            leaves.append(self.gather_column(tokens, index))
        return self.tree.build(leaves)

    def gather_lengths(self, tokens: list) -> object:
        """Return the sizes of the padded axes, in the structure of a batch."""
        leaves: list = []
        for index in range(len(self.columns)):
            axes: tuple = self.columns[index].component.unknown_axes
            sizes: list = []
            for token in tokens:
                for axis in axes:
                    sizes.append(cnp.PyArray_DIM(self.get_component(token, index), axis))
            shape: list = [-1, len(axes)] if len(axes) > 1 else [-1]
            leaves.append(np.array(sizes, np.int64).reshape(shape) if axes else None)
        return self.tree.build(leaves)

    @cython.cfunc
    def get_component(self, token: object, index: cython.Py_ssize_t) -> object:
        inputs = cython.cast(RequestToken, token).inputs
        return inputs if self.is_single else cython.cast(list, inputs)[index]

    @cython.cfunc
    def gather_column(self, tokens: list, index: cython.Py_ssize_t) -> object:
        column: Column = self.columns[index]
        is_padded: cython.bint = column.rank > 0 and not column.has_fixed_shape
        if column.has_fixed_shape and not column.holds_references:
            dims = cython.declare(cnp.npy_intp[65])
            dims[0] = len(tokens)
            memcpy(dims + 1, column.dims, column.rank * cython.sizeof(cnp.npy_intp))
            array: cnp.ndarray = new_array(column.dtype, column.rank + 1, dims)
            for row in range(len(tokens)):
                target: cython.p_char = cnp.PyArray_BYTES(array) + row * column.min_bytes
                source = self.get_component(tokens[row], index)
                if type(source) is bytes:
                    memcpy(target, PyBytes_AS_STRING(source), column.min_bytes)
                else:
                    copy_array(target, cython.cast(cnp.ndarray, source), column.dtype)
            return array
        if is_padded and not self.concatenates:
            batch = self.pad_column(tokens, index)
        else:
            values: list = []
            for token in tokens:
                values.append(self.get_component(token, index))
            if column.rank == 0:
                batch = np.fromiter(values, object, len(values))
            else:
                batch = np.concatenate(values) if is_padded else np.stack(values)
        if column.holds_references and column.string_type is None:
            wait_for_cuda_events(batch)
        return batch

    @cython.cfunc
    def pad_column(self, tokens: list, index: cython.Py_ssize_t) -> object:
        column: Column = self.columns[index]
        length_axis: cython.int = self.length_axes[index]
        shape: list = [len(tokens)]
        is_contiguous: cython.bint = not column.holds_references
        source: cnp.ndarray
        for axis in range(column.rank):
            size: cython.Py_ssize_t = column.dims[axis]
            if size < 0:
                is_contiguous &= axis == 0
                for token in tokens:
                    size = max(size, cnp.PyArray_DIM(self.get_component(token, index), axis))
                    if self.pads_to_bucket and axis == length_axis:
                        size = max(size, cython.cast(RequestToken, token).size)
                if axis == length_axis:
                    size = self.get_padded_length(size)
                else:
                    size = _round_up_to_power_of_two(size) if self.pads_to_bucket else size
                    size = column.round_up_size(size)
            shape.append(size)
        batch: cnp.ndarray = np.empty(shape, column.dtype)
        batch[...] = column.fill_value
        row_bytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(batch) // len(tokens)
        for row in range(len(tokens)):
            source = self.get_component(tokens[row], index)
            if is_contiguous:
                offset: cython.Py_ssize_t = row * row_bytes
                if self.pads_left:
                    offset += row_bytes - cnp.PyArray_NBYTES(source)
                copy_array(cnp.PyArray_BYTES(batch) + offset, source, column.dtype)
                continue
            region: list = [row]
            for axis in range(column.rank):
                size = cnp.PyArray_DIM(source, axis)
                is_left: cython.bint = self.pads_left and axis == length_axis
                region.append(slice(shape[axis + 1] - size, None) if is_left else slice(size))
            batch[tuple(region)] = source
        return batch


@cython.cfunc
@cython.exceptval(check=False)
def _round_up_to_power_of_two(size: cython.Py_ssize_t) -> cython.Py_ssize_t:
    power: cython.Py_ssize_t = 1
    while power < size:
        power *= 2
    return power


@cython.cfunc
def _copy_component(column: Column, value: object) -> object:
    """Return a validated copy of `value`.

    A scalar string or object is not put in an array. A small array of a fixed shape becomes
    `bytes`, which are cheaper to allocate.
    """
    if not column.holds_references:
        array: cnp.ndarray = column.as_array(value)
        if column.has_fixed_shape and column.min_bytes <= MAX_INLINE_BYTES:
            buffer = PyBytes_FromStringAndSize(cython.NULL, column.min_bytes)
            copy_array(PyBytes_AS_STRING(buffer), array, column.dtype)
            return buffer
        copy: cnp.ndarray = new_array(
            column.dtype, cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array)
        )
        copy_array(cnp.PyArray_BYTES(copy), array, column.dtype)
        return copy
    if column.rank:
        value = column.as_array(value).copy()
    elif column.string_type is not None and type(value) is not column.string_type:
        value = column.component.convert(value)[()]
    elif column.is_opaque and value is not None:
        value = column.component.copy_object(value)
    if column.string_type is None:
        record_cuda_events(value)
    return value


@cython.cclass
class FormatTable:
    """Finds the format of a request. Unless one is declared, it depends only on that request."""

    def __init__(
        self, infer_format: object, declared_format: object, padded_axes: tuple, axes_by_field: dict
    ) -> None:
        self.infer_format, self.declared_format = infer_format, declared_format
        self.padded_axes, self.axes_by_field = padded_axes, axes_by_field
        self.formats_by_signature = {}

    def declare_format(self, example: object) -> None:
        """Give all requests the format of `example`."""
        self.declared_format = self.infer_format(example)

    @cython.cfunc
    def get_format(self, value: object) -> RequestFormat:
        if self.declared_format is not None:
            return self.declared_format
        request_format: RequestFormat = self.last_format
        if request_format is not None and request_format.is_single:
            column = cython.cast(Column, request_format.columns[0])
            if not column.holds_references and column.is_matching_array(value, 0):
                return request_format
        signature = self.get_signature(value, self.padded_axes, 0)
        request_format = self.formats_by_signature.get(signature)
        if request_format is None:
            request_format = self.infer_format(value)
            if len(self.formats_by_signature) >= MAX_CACHED_SIGNATURES:
                self.formats_by_signature.clear()
            if signature is not None:
                self.formats_by_signature[signature] = request_format
        self.last_format = request_format
        return request_format

    @cython.cfunc
    def get_signature(self, value: object, axes: tuple, depth: cython.int) -> object:
        """Return a hashable value that determines the format of `value`, or None if unknown."""
        if (scalar_type := _get_scalar_type(value)) is not None:
            return scalar_type
        if depth > MAX_DEPTH:
            return None
        signature: list = [type(value)]
        if type(value) is list and (item_types := _get_item_types(value)) is not None:
            return list, item_types, None if 0 in axes or -1 in axes else len(value)
        if type(value) is dict:
            fields = value.items()
        elif type(value) is tuple:
            fields = enumerate(value)
        elif hasattr(value, "__dlpack__") or isinstance(value, np.generic):
            if getattr(value.dtype, "kind", None) in ("O", "S", "U", "T"):
                return None
            shape: tuple = tuple(value.shape)
            signature.append(value.dtype)
            for axis in range(len(shape)):
                signature.append(None if axis in axes or axis - len(shape) in axes else shape[axis])
            return tuple(signature)
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            fields = zip(value._fields, value, strict=True)
        elif is_dataclass_instance(value):
            fields = get_fields(value).items()
        else:
            return None
        for key, item in fields:
            item_signature = self.get_signature(item, self.axes_by_field.get(key, axes), depth + 1)
            if item_signature is None:
                return None
            signature.append((key, item_signature))
        return tuple(signature)


@cython.cfunc
def _get_scalar_type(value: object) -> object:
    """Return the type of a Python scalar whose type determines its dtype, or else None."""
    overflow: cython.int = 0
    if type(value) is int:
        PyLong_AsLongLongAndOverflow(value, cython.address(overflow))
        return None if overflow else int
    if type(value) is float or type(value) is str or type(value) is bytes or type(value) is bool:
        return type(value)
    return None


@cython.cfunc
def _get_item_types(items: list) -> object:
    """Return the set of the types in a flat list of Python scalars, or else None."""
    item_types: set = set()
    previous_type = None
    for item in items:
        item_type = _get_scalar_type(item)
        if item_type is None:
            return None
        if item_type is not previous_type:
            item_types.add(item_type)
            previous_type = item_type
    # Any other combination is a structure, whose format depends on the order of the items.
    return frozenset(item_types) if len(item_types) == 1 or item_types == {int, float} else None
