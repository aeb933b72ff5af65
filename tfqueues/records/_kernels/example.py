"""Parsing and encoding of Examples and SequenceExamples in the protocol buffer wire format.

The parser first locates each requested feature in each record, and then decodes each feature
directly into its array. The messages have these field numbers:

    Example          1: map of Feature
    SequenceExample  1: map of Feature, 2: map of FeatureList
    a map            1: entries, each with 1: name, 2: value
    FeatureList      1: Features
    Feature          oneof kind 1: BytesList, 2: FloatList, 3: Int64List, each with 1: values

The parser is not recursive, and checks each length against its enclosing message before use.
"""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.mem import PyMem_Calloc, PyMem_Free
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_XDECREF, Py_XINCREF
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcmp, memcpy

cnp.import_array()

ByteSpan = cython.struct(position=cython.p_uchar, end=cython.p_uchar)
# `number` is 0 at the end of a message, and -1 where it is malformed.
WireField = cython.struct(number=int64_t, wire_type=cython.int, body=ByteSpan)
# Values beyond `capacity` are counted but not stored. `found_kind` is the feature's list type.
ValueSink = cython.struct(
    data=cython.p_char, capacity=cython.Py_ssize_t, count=cython.Py_ssize_t, found_kind=cython.int
)
NameSlot = cython.struct(name=ByteSpan, column=cython.Py_ssize_t)

VARINT = cython.declare(cython.int, 0)
FIXED64 = cython.declare(cython.int, 1)
DELIMITED = cython.declare(cython.int, 2)
FIXED32 = cython.declare(cython.int, 5)
BYTES = cython.declare(cython.int, 1)
FLOAT = cython.declare(cython.int, 2)
INT64 = cython.declare(cython.int, 3)

_KIND_NAMES = (None, "bytes", "float32", "int64")


class InvalidRowError(Exception):
    """A record is invalid. The arguments are the row index and the reason."""


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _read_varint(span: cython.pointer[ByteSpan], value: cython.pointer[uint64_t]) -> cython.bint:
    total: uint64_t = 0
    shift: cython.int = 0
    while span.position < span.end and shift < 70:
        byte: uint64_t = span.position[0]
        span.position += 1
        total |= (byte & 0x7F) << shift
        if byte < 0x80:
            value[0] = total
            return True
        shift += 7
    return False


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _read_field(span: cython.pointer[ByteSpan]) -> WireField:
    field: WireField = WireField(0, DELIMITED, ByteSpan(span.position, span.position))
    if span.position == span.end:
        return field
    field.number = -1
    tag: uint64_t = 0
    size: uint64_t = 0
    if not _read_varint(span, cython.address(tag)) or tag < 8 or tag >> 32:
        return field
    field.wire_type = tag & 7
    field.body.position = span.position
    if field.wire_type == DELIMITED:
        if not _read_varint(span, cython.address(size)):
            return field
        field.body.position = span.position
    elif field.wire_type == VARINT:
        if not _read_varint(span, cython.address(size)):
            return field
        size = 0
    elif field.wire_type == FIXED32:
        size = 4
    elif field.wire_type == FIXED64:
        size = 8
    else:
        return field
    if size <= cython.cast(uint64_t, span.end - span.position):
        span.position += size
        field.body.end = span.position
        field.number = tag >> 3
    return field


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _find_submessage(
    span: cython.pointer[ByteSpan], field_number: cython.int, submessage: cython.pointer[ByteSpan]
) -> cython.int:
    """Find the next field `field_number`. Return 1, 0 at the end, or -1 if malformed."""
    while True:
        field = _read_field(span)
        if field.number <= 0:
            return field.number
        if field.number == field_number:
            submessage[0] = field.body
            return 1 if field.wire_type == DELIMITED else -1


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _read_entry(
    entry_span: ByteSpan, name: cython.pointer[ByteSpan], value: cython.pointer[ByteSpan]
) -> cython.bint:
    name[0] = value[0] = ByteSpan(entry_span.position, entry_span.position)
    has_value: cython.bint = False
    while True:
        field = _read_field(cython.address(entry_span))
        if field.number <= 0:
            return field.number == 0
        if field.number <= 2 and field.wire_type != DELIMITED:
            return False
        if field.number == 1:
            name[0] = field.body
        elif field.number == 2:
            if has_value:
                return False
            value[0] = field.body
            has_value = True


@cython.cfunc
@cython.inline
def _append_bytes(body: ByteSpan, sink: cython.pointer[ValueSink]) -> cython.int:
    if sink.count < sink.capacity:
        value = PyBytes_FromStringAndSize(
            cython.cast(cython.p_char, body.position), body.end - body.position
        )
        _set_object(sink.data, sink.count, cython.cast(cython.pointer[PyObject], value))
    sink.count += 1
    return 1


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _set_object(
    data: cython.p_char, index: cython.Py_ssize_t, value: cython.pointer[PyObject]
) -> cython.void:
    items = cython.cast(cython.pointer[cython.pointer[PyObject]], data)
    Py_XINCREF(value)
    Py_XDECREF(items[index])
    items[index] = value


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _append_floats(body: ByteSpan, sink: cython.pointer[ValueSink]) -> cython.bint:
    count: cython.Py_ssize_t = (body.end - body.position) // 4
    index: cython.Py_ssize_t
    if count <= sink.capacity - sink.count:
        for index in range(count):
            position = body.position + 4 * index
            bits: uint32_t = (
                position[0]
                | position[1] << 8
                | position[2] << 16
                | cython.cast(uint32_t, position[3]) << 24
            )
            cython.cast(cython.pointer[uint32_t], sink.data)[sink.count + index] = bits
    sink.count += count
    return (body.end - body.position) % 4 == 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _append_integers(body: ByteSpan, sink: cython.pointer[ValueSink]) -> cython.bint:
    value: uint64_t = 0
    count = sink.count
    capacity = sink.capacity
    values = cython.cast(cython.pointer[uint64_t], sink.data)
    while body.position < body.end:
        if not _read_varint(cython.address(body), cython.address(value)):
            return False
        if count < capacity:
            values[count] = value
        count += 1
    sink.count = count
    return True


@cython.cfunc
def _decode_feature(
    feature_span: ByteSpan, kind: cython.int, sink: cython.pointer[ValueSink]
) -> cython.int:
    """Append the values to `sink`, up to a list of another kind. Return 0 if malformed."""
    while True:
        values = _read_field(cython.address(feature_span))
        if values.number <= 0:
            return values.number == 0
        if values.number > INT64:
            continue
        if values.wire_type != DELIMITED:
            return 0
        sink.found_kind = values.number
        if sink.found_kind != kind:
            return 1
        while True:
            field = _read_field(cython.address(values.body))
            if field.number < 0:
                return 0
            if field.number == 0:
                break
            if field.number != 1:
                continue
            # Numbers are either packed into one field, or stored in one field each.
            is_packed: cython.bint = field.wire_type == DELIMITED
            is_valid: cython.bint
            if kind == BYTES:
                is_valid = is_packed and _append_bytes(field.body, sink)
            elif kind == FLOAT:
                is_valid = (is_packed or field.wire_type == FIXED32) and _append_floats(
                    field.body, sink
                )
            else:
                is_valid = (is_packed or field.wire_type == VARINT) and _append_integers(
                    field.body, sink
                )
            if not is_valid:
                return 0


@cython.cfunc
def _allocate_array(kind: cython.int, count: cnp.npy_intp) -> cnp.ndarray:
    type_number: cython.int = (
        cnp.NPY_OBJECT if kind == BYTES else cnp.NPY_FLOAT32 if kind == FLOAT else cnp.NPY_INT64
    )
    return cnp.PyArray_EMPTY(1, cython.address(count), type_number, 0)


@cython.cfunc
def _allocate_zeroed(count: cython.Py_ssize_t, size: cython.size_t) -> cython.p_void:
    memory = PyMem_Calloc(count + 1, size)
    if memory == cython.NULL:
        raise MemoryError
    return memory


@cython.cfunc
def _make_span(data: bytes) -> ByteSpan:
    position = cython.cast(cython.p_uchar, PyBytes_AS_STRING(data))
    return ByteSpan(position, position + len(data))


@cython.cfunc
def _make_malformed_error(row: cython.Py_ssize_t) -> object:
    return InvalidRowError(row, "the record is not a valid protocol buffer of this message type")


@cython.final
@cython.cclass
class FeatureNameIndex:
    """A hash table from distinct feature names to their column indices."""

    names: tuple
    slots: cython.pointer[NameSlot]
    mask: uint64_t

    def __cinit__(self, names: tuple) -> None:
        self.names = names
        self.mask = 7
        while self.mask < cython.cast(uint64_t, 4 * len(names)):
            self.mask = 2 * self.mask + 1
        self.slots = cython.cast(
            cython.pointer[NameSlot], _allocate_zeroed(self.mask, cython.sizeof(NameSlot))
        )
        for column, name in enumerate(names):
            span = _make_span(name)
            self.find_slot(span)[0] = NameSlot(span, column)

    def __dealloc__(self) -> None:
        PyMem_Free(self.slots)

    @cython.cfunc
    @cython.exceptval(check=False)
    def find_slot(self, name: ByteSpan) -> cython.pointer[NameSlot]:
        """Return the slot that contains `name`, or the empty slot in which to insert it."""
        size: cython.Py_ssize_t = name.end - name.position
        multiplier: uint64_t = 0x9E3779B97F4A7C15
        hash_code: uint64_t = size
        word: uint64_t = 0
        position = name.position
        while name.end - position >= 8:
            memcpy(cython.address(word), position, 8)
            hash_code = (hash_code ^ word ^ hash_code >> 32) * multiplier
            position += 8
        word = 0
        while position < name.end:
            word = word << 8 | position[0]
            position += 1
        hash_code = (hash_code ^ word ^ hash_code >> 32) * multiplier >> 40
        while True:
            slot = self.slots + (hash_code & self.mask)
            if slot.name.position == cython.NULL or (
                slot.name.end - slot.name.position == size
                and memcmp(slot.name.position, name.position, size) == 0
            ):
                return slot
            hash_code += 1


@cython.final
@cython.cclass
class FeatureTable:
    """The byte span of each feature in each row. The span of a missing feature is null."""

    records: tuple
    spans: cython.pointer[ByteSpan]
    row_count = cython.declare(cython.Py_ssize_t, visibility="readonly")
    column_count: cython.Py_ssize_t

    def __dealloc__(self) -> None:
        PyMem_Free(self.spans)

    @cython.cfunc
    def get_column_spans(self, column: cython.Py_ssize_t) -> cython.pointer[ByteSpan]:
        if not 0 <= column < self.column_count:
            raise IndexError(column)
        return self.spans + column * self.row_count

    @cython.cfunc
    def decode_row(
        self,
        spans: cython.pointer[ByteSpan],
        row: cython.Py_ssize_t,
        kind: cython.int,
        data: cython.p_char,
        capacity: cython.Py_ssize_t,
    ) -> cython.Py_ssize_t:
        """Decode a row into `data`. Return its value count, or -2 if the row has no list."""
        sink: ValueSink = ValueSink(data, capacity, 0, 0)
        if not _decode_feature(spans[row], kind, cython.address(sink)):
            raise _make_malformed_error(row)
        if sink.found_kind == 0:
            return -2
        if sink.found_kind != kind:
            raise InvalidRowError(
                row, f"expected {_KIND_NAMES[kind]}, got {_KIND_NAMES[sink.found_kind]}"
            )
        return sink.count

    def decode_fixed_length(
        self,
        column: cython.Py_ssize_t,
        kind: cython.int,
        size: cython.Py_ssize_t,
        default: cnp.ndarray | None,
    ) -> cnp.ndarray:
        """Return a flat array of `size` values per row. `default` is one contiguous row."""
        spans = self.get_column_spans(column)
        values = _allocate_array(kind, cython.cast(object, self.row_count) * size)
        if default is not None and (default.dtype != values.dtype or default.size != size):
            raise ValueError(f"default must have {size} values of dtype {values.dtype}.")
        row_bytes: cython.Py_ssize_t = size * cnp.PyArray_ITEMSIZE(values)
        row: cython.Py_ssize_t
        index: cython.Py_ssize_t
        for row in range(self.row_count):
            data = cnp.PyArray_BYTES(values) + row * row_bytes
            count = self.decode_row(spans, row, kind, data, size)
            if count == size:
                continue
            if count >= 0:
                raise InvalidRowError(
                    row, f"expected {size} value{'' if size == 1 else 's'}, got {count}"
                )
            if default is None:
                raise InvalidRowError(row, "the feature is missing, and has no default_value")
            if kind == BYTES:
                items = cython.cast(
                    cython.pointer[cython.pointer[PyObject]], cnp.PyArray_BYTES(default)
                )
                for index in range(size):
                    _set_object(data, index, items[index])
            else:
                memcpy(data, cnp.PyArray_BYTES(default), row_bytes)
        return values

    def decode_variable_length(
        self,
        column: cython.Py_ssize_t,
        kind: cython.int,
        is_required: cython.bint,
        step_size: cython.Py_ssize_t = 1,
    ) -> tuple:
        """Return all values, and each row's value count, which is a multiple of `step_size`."""
        spans = self.get_column_spans(column)
        lengths = _allocate_array(INT64, self.row_count)
        counts = cython.cast(cython.pointer[int64_t], cnp.PyArray_BYTES(lengths))
        total: cython.Py_ssize_t = 0
        row: cython.Py_ssize_t
        for row in range(self.row_count):
            count = self.decode_row(spans, row, kind, cython.NULL, 0)
            if count < 0 and is_required:
                raise InvalidRowError(row, "the feature is missing, and allow_missing is false")
            counts[row] = max(count, 0)
            if step_size > 1 and counts[row] % step_size:
                raise InvalidRowError(
                    row, f"expected a multiple of {step_size} values, got {count}"
                )
            total += counts[row]
        values = _allocate_array(kind, total)
        data = cnp.PyArray_BYTES(values)
        for row in range(self.row_count):
            self.decode_row(spans, row, kind, data, counts[row])
            data += counts[row] * cnp.PyArray_ITEMSIZE(values)
        return values, lengths

    def split_steps(self, column: cython.Py_ssize_t, is_required: cython.bint) -> tuple:
        """Return a table with one row per step of the feature lists, and each list's length."""
        spans = self.get_column_spans(column)
        lengths = _allocate_array(INT64, self.row_count)
        counts = cython.cast(cython.pointer[int64_t], cnp.PyArray_BYTES(lengths))
        step: ByteSpan = ByteSpan(cython.NULL, cython.NULL)
        total: cython.Py_ssize_t = 0
        row: cython.Py_ssize_t
        for row in range(self.row_count):
            remaining = spans[row]
            if remaining.position == cython.NULL and is_required:
                raise InvalidRowError(row, "the feature is missing, and allow_missing is false")
            counts[row] = 0
            while status := _find_submessage(cython.address(remaining), 1, cython.address(step)):
                if status < 0:
                    raise _make_malformed_error(row)
                counts[row] += 1
            total += counts[row]
        table = _allocate_table(self.records, total, 1)
        total = 0
        for row in range(self.row_count):
            remaining = spans[row]
            while _find_submessage(cython.address(remaining), 1, table.spans + total):
                total += 1
        return table, lengths


@cython.cfunc
def _allocate_table(
    records: tuple, row_count: cython.Py_ssize_t, column_count: cython.Py_ssize_t
) -> FeatureTable:
    table: FeatureTable = FeatureTable.__new__(FeatureTable)
    table.spans = cython.cast(
        cython.pointer[ByteSpan],
        _allocate_zeroed(row_count * column_count, cython.sizeof(ByteSpan)),
    )
    table.records, table.row_count, table.column_count = records, row_count, column_count
    return table


MapIterator = cython.struct(
    record=ByteSpan, entries=ByteSpan, number=cython.int, name=ByteSpan, value=ByteSpan
)


@cython.cfunc
def _make_map_iterator(record: bytes, field_number: cython.int) -> MapIterator:
    null_span: ByteSpan = ByteSpan(cython.NULL, cython.NULL)
    return MapIterator(_make_span(record), null_span, field_number, null_span, null_span)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _read_next_entry(iterator: cython.pointer[MapIterator]) -> cython.int:
    """Set the iterator's `name` and `value`, and return a status as `_find_submessage` does.

    A map may be split over several fields.
    """
    entry_span: ByteSpan = iterator.entries
    while True:
        status = _find_submessage(cython.address(iterator.entries), 1, cython.address(entry_span))
        if status > 0:
            is_valid = _read_entry(
                entry_span, cython.address(iterator.name), cython.address(iterator.value)
            )
            return 1 if is_valid else -1
        if status == 0:
            status = _find_submessage(
                cython.address(iterator.record), iterator.number, cython.address(iterator.entries)
            )
        if status <= 0:
            return status


def locate_features(
    records: tuple, field_number: cython.int, names: FeatureNameIndex
) -> FeatureTable:
    """Locate `names` in the map `field_number` of each record. The last duplicate name is used."""
    table = _allocate_table(records, len(records), len(names.names))
    row: cython.Py_ssize_t
    for row in range(table.row_count):
        record = records[row]
        if type(record) is not bytes:
            raise TypeError(f"Record {row} must be bytes, got {type(record).__name__}.")
        iterator = _make_map_iterator(record, field_number)
        while status := _read_next_entry(cython.address(iterator)):
            if status < 0:
                raise _make_malformed_error(row)
            slot = names.find_slot(iterator.name)
            if slot.name.position != cython.NULL:
                table.spans[slot.column * table.row_count + row] = iterator.value
    return table


def read_feature_kinds(record: bytes) -> dict:
    """Return the kind of each feature of an Example by name, or 0 if it has no list."""
    kinds = {}
    iterator = _make_map_iterator(record, 1)
    while status := _read_next_entry(cython.address(iterator)):
        sink: ValueSink = ValueSink(cython.NULL, 0, 0, 0)
        if status < 0 or not _decode_feature(iterator.value, 0, cython.address(sink)):
            raise _make_malformed_error(0)
        name = cython.cast(cython.p_char, iterator.name.position)[
            : iterator.name.end - iterator.name.position
        ]
        kinds[name] = sink.found_kind
    return kinds


def make_ragged_indices(row_lengths: object) -> cnp.ndarray:
    """Return the (row, index in row) pair of each value, for rows with these lengths."""
    array: cnp.ndarray = cnp.PyArray_FROM_OTF(row_lengths, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)
    lengths = cython.cast(cython.pointer[int64_t], cnp.PyArray_BYTES(array))
    total: cython.Py_ssize_t = 0
    row: cython.Py_ssize_t
    index: cython.Py_ssize_t
    for row in range(cnp.PyArray_SIZE(array)):
        total += max(lengths[row], 0)
    indices = _allocate_array(INT64, 2 * total)
    position = cython.cast(cython.pointer[int64_t], cnp.PyArray_BYTES(indices))
    for row in range(cnp.PyArray_SIZE(array)):
        for index in range(lengths[row]):
            position[0], position[1] = row, index
            position += 2
    return indices.reshape(total, 2)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_varint_size(value: uint64_t) -> cython.Py_ssize_t:
    size: cython.Py_ssize_t = 1
    while value >= 0x80:
        value >>= 7
        size += 1
    return size


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _write_varint(position: cython.p_uchar, value: uint64_t) -> cython.p_uchar:
    while value >= 0x80:
        position[0] = (value & 0x7F) | 0x80
        value >>= 7
        position += 1
    position[0] = value
    return position + 1


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_data_pointer(data: bytes) -> cython.p_uchar:
    return cython.cast(cython.p_uchar, PyBytes_AS_STRING(data))


@cython.ccall
def encode_fields(field_number: cython.uchar, bodies: tuple) -> bytes:
    """Encode each byte string in `bodies` as a length-delimited field `field_number`."""
    size: cython.Py_ssize_t = 0
    body: bytes
    for body in bodies:
        size += 1 + _get_varint_size(len(body)) + len(body)
    encoded = PyBytes_FromStringAndSize(cython.NULL, size)
    position = _get_data_pointer(encoded)
    for body in bodies:
        position[0] = field_number << 3 | 2
        position = _write_varint(position + 1, len(body))
        memcpy(position, _get_data_pointer(body), len(body))
        position += len(body)
    return encoded


@cython.cfunc
def _encode_packed_list(kind: cython.uchar, values: bytes) -> bytes:
    return encode_fields(kind, (encode_fields(1, (values,)) if values else b"",))


@cython.cfunc
def _encode_floats(values: cython.p_float, count: cython.Py_ssize_t) -> bytes:
    encoded = PyBytes_FromStringAndSize(cython.NULL, 4 * count)
    position = _get_data_pointer(encoded)
    bits: uint32_t = 0
    index: cython.Py_ssize_t
    byte_index: cython.int
    for index in range(count):
        memcpy(cython.address(bits), values + index, 4)
        for byte_index in range(4):
            position[4 * index + byte_index] = (bits >> 8 * byte_index) & 0xFF
    return _encode_packed_list(2, encoded)


@cython.cfunc
def _encode_integers(values: cython.pointer[uint64_t], count: cython.Py_ssize_t) -> bytes:
    # Allocate for the longest encoding, because another thread may modify `values`.
    buffer = PyBytes_FromStringAndSize(cython.NULL, 10 * count)
    position = _get_data_pointer(buffer)
    index: cython.Py_ssize_t
    for index in range(count):
        position = _write_varint(position, values[index])
    return _encode_packed_list(3, buffer[: position - _get_data_pointer(buffer)])


def try_encode_feature(value: object) -> bytes | None:
    """Encode a built-in scalar or a contiguous float32 or int64 array; otherwise return None."""
    integer_value: uint64_t
    float_value: cython.float
    if type(value) is bytes:
        return encode_fields(1, (encode_fields(1, (value,)),))
    if type(value) is int and -(2**62) < value < 2**62:
        integer_value = cython.cast(cython.longlong, value)
        return _encode_integers(cython.address(integer_value), 1)
    if type(value) is float and -3e38 < value < 3e38:
        float_value = value
        return _encode_floats(cython.address(float_value), 1)
    if cnp.PyArray_CheckExact(value) and cnp.PyArray_ISCARRAY_RO(value):
        data = cnp.PyArray_DATA(value)
        if cnp.PyArray_TYPE(value) == cnp.NPY_FLOAT32:
            return _encode_floats(cython.cast(cython.p_float, data), cnp.PyArray_SIZE(value))
        if cnp.PyArray_TYPE(value) == cnp.NPY_INT64:
            return _encode_integers(
                cython.cast(cython.pointer[uint64_t], data), cnp.PyArray_SIZE(value)
            )
    return None


def encode_map_entry(name: bytes, value: bytes) -> bytes:
    return encode_fields(1, (name,)) + encode_fields(2, (value,))
