"""Assigns token sequences to rows of a fixed length, and writes the rows.

A document is split into segments of at most one row. Segments refer to their document's array, so
each token is copied once, into the output. Best fit keeps a buffer of segments and one open row.
Whenever the buffer is full, one segment moves to the open row, or that row is closed. The result
therefore depends only on the order of the documents, and not on how many arrive in one call.
"""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.stdint import int32_t, int64_t, uint16_t, uint32_t
from cython.cimports.libc.string import memcpy, memmove
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large

from tfqueues.array_ops._kernels.runtime import allocate_empty

cnp.import_array()

INT64 = cython.declare(object, np.dtype(np.int64))
# The label that PyTorch's cross entropy ignores.
IGNORED_LABEL = cython.declare(int64_t, -100)
# One segment may leave this fraction of the median length free. Closing every small gap with a pair
# would use up the short segments, which the long ones need.
TOLERANCE_DIVISOR = cython.declare(int64_t, 24)

TokenRange = cython.struct(
    data=cython.p_void, type_number=cython.int, start=cython.Py_ssize_t, count=cython.Py_ssize_t
)
# A segment at an offset of the output, which is written without the GIL. Padding has the ID 0.
Span = cython.struct(
    tokens=TokenRange,
    labels=TokenRange,
    offset=cython.Py_ssize_t,
    length=cython.Py_ssize_t,
    segment_id=int64_t,
)


@cython.final
@cython.cclass
class Segment:
    """A range of a document. It extends one past `tokens` if it includes the `eos_id`."""

    tokens: cnp.ndarray
    labels: cnp.ndarray
    tag: object
    start: cython.Py_ssize_t
    length: cython.Py_ssize_t


@cython.cfunc
def _make_segment(
    tokens: cnp.ndarray,
    labels: object,
    tag: object,
    start: cython.Py_ssize_t,
    length: cython.Py_ssize_t,
) -> Segment:
    segment: Segment = Segment.__new__(Segment)
    segment.tokens, segment.labels, segment.tag = tokens, labels, tag
    segment.start, segment.length = start, length
    return segment


@cython.cfunc
@cython.exceptval(check=False)
def _is_token_array(value: object) -> cython.bint:
    """Return whether `_copy_tokens` can read `value`."""
    if not cnp.PyArray_CheckExact(value):
        return False
    array = cython.cast(cnp.ndarray, value)
    if cnp.PyArray_NDIM(array) != 1 or not cnp.PyArray_ISCARRAY_RO(array):
        return False
    type_number: cython.int = cnp.PyArray_TYPE(array)
    return (
        type_number == cnp.NPY_INT32
        or type_number == cnp.NPY_INT64
        or type_number == cnp.NPY_UINT16
        or type_number == cnp.NPY_UINT32
    )


@cython.cfunc
@cython.exceptval(check=False)
def _get_token_range(array: cnp.ndarray, segment: Segment) -> TokenRange:
    """Return the range of `segment` in `array`, which is its tokens or its labels."""
    count: cython.Py_ssize_t = min(segment.length, cnp.PyArray_SIZE(array) - segment.start)
    return TokenRange(cnp.PyArray_DATA(array), cnp.PyArray_TYPE(array), segment.start, count)


@cython.cfunc
@cython.exceptval(check=False)
def _make_span(segment: Segment, offset: cython.Py_ssize_t, segment_id: int64_t) -> Span:
    tokens: TokenRange = _get_token_range(segment.tokens, segment)
    if segment.labels is None:
        return Span(tokens, tokens, offset, segment.length, segment_id)
    labels: TokenRange = _get_token_range(segment.labels, segment)
    return Span(tokens, labels, offset, segment.length, segment_id)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _copy_tokens(
    output: cython.pointer[int64_t], tokens: TokenRange, length: cython.Py_ssize_t, eos_id: int64_t
) -> cython.void:
    """Write `tokens`, and then `eos_id` up to `length`."""
    start: cython.Py_ssize_t = tokens.start
    count: cython.Py_ssize_t = tokens.count
    data: cython.p_void = tokens.data
    type_number: cython.int = tokens.type_number
    index: cython.Py_ssize_t
    if type_number == cnp.NPY_INT32:
        for index in range(count):
            output[index] = cython.cast(cython.pointer[int32_t], data)[start + index]
    elif type_number == cnp.NPY_UINT16:
        for index in range(count):
            output[index] = cython.cast(cython.pointer[uint16_t], data)[start + index]
    elif type_number == cnp.NPY_UINT32:
        for index in range(count):
            output[index] = cython.cast(cython.pointer[uint32_t], data)[start + index]
    elif type_number == cnp.NPY_INT64 and count > 0:
        memcpy(output, cython.cast(cython.pointer[int64_t], data) + start, 8 * count)
    _fill(output + max(count, 0), length - max(count, 0), eos_id)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _fill(output: cython.pointer[int64_t], count: cython.Py_ssize_t, value: int64_t) -> cython.void:
    index: cython.Py_ssize_t
    for index in range(count):
        output[index] = value


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _write_span(
    span: cython.pointer[Span],
    outputs: cython.pointer[cython.pointer[int64_t]],
    pad_id: int64_t,
    eos_id: int64_t,
) -> cython.void:
    """Write to the input, position and segment IDs in `outputs`, and to the labels unless NULL."""
    offset: cython.Py_ssize_t = span.offset
    length: cython.Py_ssize_t = span.length
    position_ids: cython.pointer[int64_t] = outputs[1] + offset
    _fill(outputs[2] + offset, length, span.segment_id)
    if not span.segment_id:
        _fill(outputs[0] + offset, length, pad_id)
        _fill(position_ids, length, 0)
        if outputs[3]:
            _fill(outputs[3] + offset, length, IGNORED_LABEL)
        return
    _copy_tokens(outputs[0] + offset, span.tokens, length, eos_id)
    position: int64_t
    for position in range(length):
        position_ids[position] = position
    if outputs[3]:
        _copy_tokens(outputs[3] + offset, span.labels, length, eos_id)
        # A causal model would predict this token from the end of the previous segment.
        outputs[3][offset] = IGNORED_LABEL


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_data(array: cnp.ndarray) -> cython.pointer[int64_t]:
    return cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(array))


@cython.final
@cython.cclass
class SequencePacker:
    """Packs documents into rows of `length` tokens. It is not thread-safe.

    With a `buffer_size` of 0, the documents are concatenated. `convert_document` returns the tokens
    and the labels (or None) of an element that is not already in a form that the packer reads.
    """

    length: cython.Py_ssize_t
    buffer_size: cython.Py_ssize_t
    field: object
    has_labels: cython.bint
    pad_id: int64_t
    eos_id: int64_t
    eos_count: cython.Py_ssize_t
    convert_document: object
    # The buffer, sorted by length and then by arrival. The three sequences have the same order.
    buffered: list
    buffered_lengths: cython.pointer[int64_t]
    arrival_numbers: cython.pointer[int64_t]
    buffer_memory: cnp.ndarray
    arrival_count: int64_t
    open_row: list
    free_length: cython.Py_ssize_t
    closed_rows: list
    # The number of leading items of `closed_rows` that were already written.
    taken_count: cython.Py_ssize_t

    def __cinit__(
        self,
        length: cython.Py_ssize_t,
        buffer_size: cython.Py_ssize_t,
        field: object,
        has_labels: cython.bint,
        pad_id: int64_t,
        eos_id: object,
        convert_document: object,
    ) -> None:
        if length < 1 or buffer_size < 0:
            raise ValueError("length must be positive, and buffer_size must not be negative.")
        self.length, self.free_length, self.buffer_size = length, length, buffer_size
        self.field, self.has_labels, self.pad_id = field, has_labels, pad_id
        self.eos_id, self.eos_count = eos_id or 0, eos_id is not None
        self.convert_document = convert_document
        self.buffered, self.open_row, self.closed_rows = [], [], []
        self.buffer_memory = np.empty((2, buffer_size), np.int64)
        self.buffered_lengths = _get_data(self.buffer_memory)
        self.arrival_numbers = self.buffered_lengths + buffer_size

    @property
    def row_count(self) -> int:
        """The number of rows that are ready for `take_rows`."""
        return len(self.closed_rows) - self.taken_count

    def add_documents(self, documents: object, row_limit: cython.Py_ssize_t, tag: object) -> int:
        """Add from the iterator `documents`, until it ends or `row_limit` rows are ready.

        `take_rows` returns `tag` with each row that contains a part of these documents.
        Returns the number of tokens that were added.
        """
        token_count: cython.Py_ssize_t = 0
        for document in documents:
            tokens, labels = document, None
            if type(document) is dict:
                tokens = cython.cast(dict, document).get(self.field)
                if self.has_labels:
                    labels = cython.cast(dict, document).get("labels")
            if labels is not None or not _is_token_array(tokens):
                tokens, labels = self.convert_document(document)
            self._add_document(tokens, labels, tag)
            token_count += cnp.PyArray_SIZE(tokens) + self.eos_count
            if len(self.closed_rows) - self.taken_count >= row_limit:
                break
        return token_count

    @cython.cfunc
    def _add_document(self, tokens: object, labels: object, tag: object) -> cython.void:
        if not _is_token_array(tokens) or not (labels is None or _is_token_array(labels)):
            raise TypeError("Tokens and labels must be contiguous vectors of integers.")
        end: cython.Py_ssize_t = cnp.PyArray_SIZE(tokens) + self.eos_count
        start: cython.Py_ssize_t = 0
        while start < end:
            length: cython.Py_ssize_t = min(
                end - start, self.length if self.buffer_size else self.free_length
            )
            segment: Segment = _make_segment(tokens, labels, tag, start, length)
            start += length
            if not self.buffer_size:
                self._append_to_open_row(segment)
            elif length == self.length:
                self.closed_rows.append([segment])
            else:
                while len(self.buffered) == self.buffer_size:
                    self._advance_open_row()
                self._insert_into_buffer(segment)

    def flush(self) -> None:
        """Close rows until no token is buffered."""
        while self.buffered:
            self._advance_open_row()
        if self.open_row:
            self._close_open_row()

    @cython.cfunc
    def _append_to_open_row(self, segment: Segment) -> cython.void:
        self.open_row.append(segment)
        self.free_length -= segment.length
        if not self.free_length:
            self._close_open_row()

    @cython.cfunc
    def _close_open_row(self) -> cython.void:
        next_row: list = []
        self.closed_rows.append(self.open_row)
        self.open_row, self.free_length = next_row, self.length

    @cython.cfunc
    @cython.exceptval(check=False)
    def _count_fitting(self, max_length: cython.Py_ssize_t) -> cython.Py_ssize_t:
        """Return the number of buffered segments that are at most `max_length` long."""
        low: cython.Py_ssize_t = 0
        high: cython.Py_ssize_t = len(self.buffered)
        while low < high:
            middle: cython.Py_ssize_t = (low + high) // 2
            if self.buffered_lengths[middle] <= max_length:
                low = middle + 1
            else:
                high = middle
        return low

    @cython.cfunc
    def _insert_into_buffer(self, segment: Segment) -> cython.void:
        index: cython.Py_ssize_t = self._count_fitting(segment.length)
        moved_bytes: cython.Py_ssize_t = 8 * (len(self.buffered) - index)
        self.buffered.insert(index, segment)
        memmove(self.buffered_lengths + index + 1, self.buffered_lengths + index, moved_bytes)
        memmove(self.arrival_numbers + index + 1, self.arrival_numbers + index, moved_bytes)
        self.buffered_lengths[index] = segment.length
        self.arrival_numbers[index] = self.arrival_count
        self.arrival_count += 1

    @cython.cfunc
    def _advance_open_row(self) -> cython.void:
        """Move one buffered segment to the open row, or close that row if no segment fits."""
        index: cython.Py_ssize_t = self._select_segment()
        if index < 0:
            self._close_open_row()
            return
        segment: Segment = self.buffered.pop(index)
        moved_bytes: cython.Py_ssize_t = 8 * (len(self.buffered) - index)
        memmove(self.buffered_lengths + index, self.buffered_lengths + index + 1, moved_bytes)
        memmove(self.arrival_numbers + index, self.arrival_numbers + index + 1, moved_bytes)
        self._append_to_open_row(segment)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _select_segment(self) -> cython.Py_ssize_t:
        """Return the index of the next segment of the open row, or -1 if none fits."""
        lengths: cython.pointer[int64_t] = self.buffered_lengths
        count: cython.Py_ssize_t = len(self.buffered)
        free_length: cython.Py_ssize_t = self.free_length
        best: cython.Py_ssize_t = 0
        index: cython.Py_ssize_t
        # Every row starts with the oldest segment, which bounds the delay of each document.
        if free_length == self.length or free_length > 2 * lengths[count - 1]:
            first_arrival: int64_t = self.arrival_count
            for index in range(count):
                if self.arrival_numbers[index] < first_arrival:
                    best, first_arrival = index, self.arrival_numbers[index]
            return best
        best = self._count_fitting(free_length) - 1
        if best < 0 or free_length - lengths[best] <= lengths[count // 2] // TOLERANCE_DIVISOR:
            return best
        # If a pair leaves less free than the best single segment, take its longer member.
        best_total: int64_t = lengths[best]
        shorter: cython.Py_ssize_t = 0
        longer: cython.Py_ssize_t = best
        while shorter < longer and best_total < free_length:
            total: int64_t = lengths[shorter] + lengths[longer]
            if total > free_length:
                longer -= 1
            else:
                if total > best_total:
                    best, best_total = longer, total
                shorter += 1
        return best

    def take_rows(self, count: cython.Py_ssize_t, tags: list) -> dict:
        """Return the next `count` rows as int64 matrices by name, and append their `tags`."""
        if not 0 <= count <= len(self.closed_rows) - self.taken_count:
            raise ValueError(f"count must be from 0 to row_count, got {count}.")
        # Pooled memory, because page faults would take longer than writing the rows.
        shape: tuple = (count, self.length)
        input_ids: cnp.ndarray = allocate_empty(shape, INT64)
        position_ids: cnp.ndarray = allocate_empty(shape, INT64)
        segment_ids: cnp.ndarray = allocate_empty(shape, INT64)
        labels: cnp.ndarray = allocate_empty(shape, INT64) if self.has_labels else None
        rows = {"input_ids": input_ids, "position_ids": position_ids, "segment_ids": segment_ids}
        if self.has_labels:
            rows["labels"] = labels
        # This list keeps the segments' arrays alive while the GIL is released.
        taken_rows: list = self.closed_rows[self.taken_count : self.taken_count + count]
        span_count: cython.Py_ssize_t = count + sum(map(len, taken_rows))
        span_memory: cnp.ndarray = np.empty(span_count * cython.sizeof(Span), np.uint8)
        spans = cython.cast(cython.pointer[Span], cnp.PyArray_DATA(span_memory))
        self._list_spans(taken_rows, spans, tags)
        outputs = cython.declare(cython.pointer[int64_t][4])
        outputs[0], outputs[1] = _get_data(input_ids), _get_data(position_ids)
        outputs[2] = _get_data(segment_ids)
        outputs[3] = _get_data(labels) if self.has_labels else cython.NULL
        index: cython.Py_ssize_t
        thread_state: cython.p_void = release_gil_if_large(8 * len(rows) * count * self.length)
        for index in range(span_count):
            _write_span(spans + index, outputs, self.pad_id, self.eos_id)
        reacquire_gil(thread_state)
        self.taken_count += count
        # Deleting at every call would be quadratic in the row count of a long document.
        if 2 * self.taken_count >= len(self.closed_rows):
            del self.closed_rows[: self.taken_count]
            self.taken_count = 0
        return rows

    @cython.cfunc
    def _list_spans(self, rows: list, spans: cython.pointer[Span], tags: list) -> cython.void:
        """Write a span for each segment and for the padding of each row, and append the tags."""
        row_start: cython.Py_ssize_t = 0
        index: cython.Py_ssize_t
        row: list
        for row in rows:
            offset: cython.Py_ssize_t = row_start
            for index in range(len(row)):
                segment: Segment = row[index]
                spans[index] = _make_span(segment, offset, index + 1)
                offset += segment.length
                if segment.tag is not None:
                    tags.append(segment.tag)
            row_start += self.length
            spans += len(row)
            spans.offset, spans.length, spans.segment_id = offset, row_start - offset, 0
            spans += 1

    def save(self) -> tuple:
        """Return the arguments of `load`: the unwritten rows, and then the buffer by arrival."""
        segments: list = []
        row_sizes: list = []
        rows: list = self.closed_rows[self.taken_count :]
        rows.append(self.open_row)
        for row in rows:
            segments += row
            row_sizes.append(len(row))
        for index in self.buffer_memory[1, : len(self.buffered)].argsort().tolist():
            segments.append(self.buffered[index])
        lengths: list = []
        has_own_labels: cython.bint = False
        segment: Segment
        for segment in segments:
            lengths.append(segment.length)
            has_own_labels |= segment.labels is not None
        tokens: cnp.ndarray = np.empty(sum(lengths), np.int64)
        labels: cnp.ndarray = np.empty_like(tokens) if has_own_labels else None
        offset: cython.Py_ssize_t = 0
        for segment in segments:
            span: Span = _make_span(segment, offset, 0)
            _copy_tokens(_get_data(tokens) + offset, span.tokens, span.length, self.eos_id)
            if has_own_labels:
                _copy_tokens(_get_data(labels) + offset, span.labels, span.length, self.eos_id)
            offset += segment.length
        return tokens, labels, np.array(lengths, np.int64), np.array(row_sizes, np.int64)

    def load(self, tokens: object, labels: object, lengths: object, row_sizes: object) -> None:
        """Restore a result of `save` into an empty packer, or raise `ValueError`."""
        tokens = np.array(tokens, np.int64).reshape(-1)
        labels = None if labels is None else np.array(labels, np.int64).reshape(tokens.shape)
        segments: list = []
        start: cython.Py_ssize_t = 0
        for length in lengths.tolist():
            if not 0 < length <= min(self.length, len(tokens) - start):
                raise ValueError(f"The segment length {length} is out of range.")
            segments.append(_make_segment(tokens, labels, None, start, length))
            start += length
        remaining = iter(segments)
        segment: Segment
        for row_index, row_size in enumerate(row_sizes.tolist()):
            if row_index:
                self._close_open_row()
            for _ in range(row_size):
                segment = next(remaining)
                if segment.length > self.free_length:
                    raise ValueError(f"A row is longer than length={self.length}.")
                self.open_row.append(segment)
                self.free_length -= segment.length
        for segment in remaining:
            if len(self.buffered) == self.buffer_size:
                raise ValueError(f"The buffer is larger than buffer_size={self.buffer_size}.")
            self._insert_into_buffer(segment)
        if not self.free_length:
            raise ValueError("The open row is full.")
