"""Parses JSON Lines with msgspec, except for arrays of integers.

A first pass, without the GIL, finds the lines, parses each array of integers, and replaces it in
the line with a placeholder: an array of only its index. No other array of one small integer
remains.
"""

import json
import sys

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import free, realloc
from cython.cimports.libc.string import memchr, memcmp, memcpy
from cython.cimports.tfqueues.data._kernels.builtins import count_trailing_zeros

from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.data._kernels.rows import MAX_EXACT_FLOAT, stack_arrays

cnp.import_array()

# Any integer with at most this many digits fits in int64.
MAX_DIGITS = cython.declare(cython.Py_ssize_t, 18)
# After this many items, an array is likely to be long enough for `_parse_short_integers`.
MIN_LONG_ARRAY_LENGTH = cython.declare(cython.Py_ssize_t, 8)
# An array has at least 3 bytes, and its placeholder at most 21.
MAX_TEXT_GROWTH = cython.declare(cython.Py_ssize_t, 7)
INT64 = cython.declare(object, np.dtype(np.int64))
IS_LITTLE_ENDIAN = cython.declare(cython.bint, sys.byteorder == "little")

Line = cython.struct(
    index=cython.Py_ssize_t,
    start=cython.Py_ssize_t,
    end=cython.Py_ssize_t,
    text_start=cython.Py_ssize_t,
    text_end=cython.Py_ssize_t,
    depth=cython.Py_ssize_t,
)
# A range of `integers`.
Placeholder = cython.struct(start=cython.Py_ssize_t, end=cython.Py_ssize_t)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _find_byte(start: cython.p_uchar, end: cython.p_uchar, byte: cython.int) -> cython.p_uchar:
    """Return the first occurrence of `byte`, or `end`."""
    match = cython.cast(cython.p_uchar, memchr(start, byte, end - start))
    return match if match else end


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _skip_spaces(cursor: cython.p_uchar) -> cython.p_uchar:
    while cursor[0] == ord(" ") or cursor[0] == ord("\t"):
        cursor += 1
    return cursor


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _skip_string(quote: cython.p_uchar, end: cython.p_uchar) -> cython.p_uchar:
    """Return the position after the string that `quote` opens, or `end`."""
    while True:
        quote = _find_byte(quote + 1, end, ord('"'))
        if quote == end:
            return end
        backslash_count: cython.Py_ssize_t = 0
        while (quote - 1 - backslash_count)[0] == ord("\\"):
            backslash_count += 1
        if backslash_count % 2 == 0:
            return quote + 1


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _find_commas(window: cython.p_uchar) -> uint64_t:
    """Return a word whose bit `i` is set if byte `i` of the 64 in `window` is a comma."""
    ones: uint64_t = 0x0101010101010101
    # Multiplying by this gathers the lowest bit of each byte in the highest byte.
    gather: uint64_t = 0x0102040810204080
    word: uint64_t = 0
    commas: uint64_t = 0
    index: cython.int
    for index in range(8):
        memcpy(cython.address(word), window + 8 * index, 8)
        word ^= ord(",") * ones
        zero_bytes: uint64_t = ~(((word & 0x7F * ones) + 0x7F * ones) | word) >> 7 & ones
        commas |= (zero_bytes * gather >> 56) << 8 * index
    return commas


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _parse_short_integers(
    comma: cython.p_uchar,
    line_end: cython.p_uchar,
    output: cython.pointer[int64_t],
    end: cython.pointer[cython.p_uchar],
) -> cython.Py_ssize_t:
    """Parse items of 1 to 8 digits that follow `comma` and end in a comma, and return their count.

    `end` receives the last such comma. A loop over the digits would mispredict a branch for most
    tokens, so this finds the commas of a window first, and then converts each item as one word.
    """
    ones: uint64_t = 0x0101010101010101
    byte_mask: uint64_t = 0x00FF00FF00FF00FF
    pair_mask: uint64_t = 0x0000FFFF0000FFFF
    last_multiplier: uint64_t = 0x0000271000000001  # 10000 << 32 | 1
    word: uint64_t = 0
    count: cython.Py_ssize_t = 0
    window: cython.p_uchar = comma + 1
    commas: uint64_t = 0
    while not commas and line_end - window >= 64 + 8 and window - comma < 64:
        commas = _find_commas(window)
        while commas:
            next_comma: cython.p_uchar = window + count_trailing_zeros(commas)
            first_digit: cython.p_uchar = comma + 1 + (comma[1] == ord(" "))
            length: cython.size_t = next_comma - first_digit
            if length - 1 >= 8 or (first_digit[0] == ord("0")) & (length > 1):
                break
            memcpy(cython.address(word), first_digit, 8)
            word = (word ^ 0x30 * ones) << 64 - 8 * length
            if ((word + 0x76 * ones) | word) & 0x80 * ones:  # A byte is above 9.
                break
            # Each step combines neighboring groups of 1, 2 and then 4 digits.
            word = (word * (10 << 8 | 1) >> 8) & byte_mask
            word = (word * (100 << 16 | 1) >> 16) & pair_mask
            output[count] = word * last_multiplier >> 32
            count += 1
            comma = next_comma
            commas &= commas - 1
        window += 64
    end[0] = comma
    return count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _parse_integers(
    cursor: cython.p_uchar,
    line_end: cython.p_uchar,
    output: cython.pointer[int64_t],
    end: cython.pointer[cython.p_uchar],
) -> cython.Py_ssize_t:
    """Parse the array that opens at `cursor`, and return its length, or 0 for any other array.

    A line break or the terminating NUL of the data ends every loop. `end` receives the position
    after the closing bracket.
    """
    count: cython.Py_ssize_t = 0
    while True:
        if count == MIN_LONG_ARRAY_LENGTH and IS_LITTLE_ENDIAN:
            count += _parse_short_integers(cursor, line_end, output + count, end)
            cursor = end[0]
        cursor = _skip_spaces(cursor + 1)
        is_negative: cython.bint = cursor[0] == ord("-")
        if is_negative:
            cursor += 1
        first_digit: cython.p_uchar = cursor
        value: uint64_t = 0
        while cython.cast(cython.uchar, cursor[0] - ord("0")) < 10:
            value = 10 * value + (cursor[0] - ord("0"))
            cursor += 1
        digit_count: cython.Py_ssize_t = cursor - first_digit
        if not 0 < digit_count <= MAX_DIGITS or (first_digit[0] == ord("0") and digit_count > 1):
            return 0
        output[count] = -cython.cast(int64_t, value) if is_negative else cython.cast(int64_t, value)
        count += 1
        if cursor[0] != ord(","):
            cursor = _skip_spaces(cursor)
            if cursor[0] == ord("]"):
                end[0] = cursor + 1
                return count
            if cursor[0] != ord(","):
                return 0


def count_line_breaks(data: bytes) -> int:
    """Return the number of LF, CRLF and CR line breaks in `data`."""
    start = cython.cast(cython.p_uchar, PyBytes_AS_STRING(data))
    end: cython.p_uchar = start + len(data)
    count: cython.Py_ssize_t = 0
    cursor: cython.p_uchar = _find_byte(start, end, ord("\n"))
    while cursor < end:
        count += 1
        cursor = _find_byte(cursor + 1, end, ord("\n"))
    cursor = _find_byte(start, end, ord("\r"))
    while cursor < end:
        count += cursor[1] != ord("\n")
        cursor = _find_byte(cursor + 1, end, ord("\r"))
    return count


@cython.final
@cython.cclass
class LineScanner:
    """The results of the first pass over `data`."""

    data: bytes
    text: cython.p_uchar
    text_capacity: cython.Py_ssize_t
    integers: cnp.ndarray
    lines: cython.pointer[Line]
    placeholders: cython.pointer[Placeholder]
    line_count: cython.Py_ssize_t
    placeholder_count: cython.Py_ssize_t
    text_size: cython.Py_ssize_t
    integer_count: cython.Py_ssize_t

    def __cinit__(self, data: bytes) -> None:
        size: cython.Py_ssize_t = len(data)
        self.data = data
        # Each integer follows a bracket or a comma.
        self.integers = allocate_empty((size // 2 + 1,), INT64)
        start = cython.cast(cython.p_uchar, PyBytes_AS_STRING(data))
        integers = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(self.integers))
        with cython.nogil:
            has_succeeded: cython.bint = self._scan_lines(start, start + size, integers)
        if not has_succeeded:
            raise MemoryError

    def __dealloc__(self) -> None:
        free(self.text)
        free(self.lines)
        free(self.placeholders)

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _scan_lines(
        self,
        base: cython.p_uchar,
        end: cython.p_uchar,
        integers: cython.pointer[int64_t],
    ) -> cython.bint:
        """Append each line that is not blank. Return False if memory is exhausted."""
        start: cython.p_uchar = base
        line_feed: cython.p_uchar = _find_byte(start, end, ord("\n"))
        carriage_return: cython.p_uchar = _find_byte(start, end, ord("\r"))
        index: cython.Py_ssize_t = 0
        while start < end:
            if line_feed < start:
                line_feed = _find_byte(start, end, ord("\n"))
            if carriage_return < start:
                carriage_return = _find_byte(start, end, ord("\r"))
            line_end: cython.p_uchar = min(line_feed, carriage_return)
            content: cython.p_uchar = start
            # Concatenated files can have a byte-order mark at the start of any line.
            if line_end - start >= 3 and memcmp(start, b"\xef\xbb\xbf", 3) == 0:
                content += 3
            content = _skip_spaces(content)
            if content < line_end:
                lines = _reserve_item(self.lines, self.line_count, cython.sizeof(Line))
                if not lines:
                    return False
                self.lines = cython.cast(cython.pointer[Line], lines)
                line: cython.pointer[Line] = self.lines + self.line_count
                self.line_count += 1
                line.index, line.start, line.end = index, start - base, line_end - base
                if not self._scan_line(line, content, line_end, integers):
                    return False
            is_crlf: cython.bint = line_end == carriage_return and line_end + 1 == line_feed < end
            start = line_end + 1 + is_crlf
            index += 1
        return True

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _scan_line(
        self,
        line: cython.pointer[Line],
        cursor: cython.p_uchar,
        end: cython.p_uchar,
        integers: cython.pointer[int64_t],
    ) -> cython.bint:
        min_capacity: cython.Py_ssize_t = self.text_size + MAX_TEXT_GROWTH * (end - cursor)
        if min_capacity > self.text_capacity:
            memory: cython.p_void = realloc(self.text, min_capacity + self.text_size)
            if not memory:
                return False
            self.text = cython.cast(cython.p_uchar, memory)
            self.text_capacity = min_capacity + self.text_size
        text: cython.p_uchar = self.text
        line.text_start, line.depth = self.text_size, 0
        uncopied: cython.p_uchar = cursor
        array_end: cython.p_uchar = cursor
        depth: cython.Py_ssize_t = 0
        while cursor < end:
            byte: cython.uchar = cursor[0]
            if byte == ord('"'):
                cursor = _skip_string(cursor, end)
                continue
            count: cython.Py_ssize_t = 0
            if byte == ord("[") or byte == ord("{"):
                depth += 1
                line.depth = max(line.depth, depth)
                if byte == ord("["):
                    output = integers + self.integer_count
                    count = _parse_integers(cursor, end, output, cython.address(array_end))
            elif byte == ord("]") or byte == ord("}"):
                depth -= 1
            if not count:
                cursor += 1
                continue
            memcpy(text + self.text_size, uncopied, cursor - uncopied)
            self.text_size += cursor - uncopied
            self.text_size += _write_placeholder(text + self.text_size, self.placeholder_count)
            if not self._add_placeholder(count):
                return False
            cursor = uncopied = array_end
            depth -= 1
        memcpy(text + self.text_size, uncopied, end - uncopied)
        self.text_size += end - uncopied
        line.text_end = self.text_size
        return True

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _add_placeholder(self, count: cython.Py_ssize_t) -> cython.bint:
        items = _reserve_item(self.placeholders, self.placeholder_count, cython.sizeof(Placeholder))
        if not items:
            return False
        self.placeholders = cython.cast(cython.pointer[Placeholder], items)
        self.placeholders[self.placeholder_count].start = self.integer_count
        self.integer_count += count
        self.placeholders[self.placeholder_count].end = self.integer_count
        self.placeholder_count += 1
        return True

    @cython.cfunc
    def convert_lists(self, value: object) -> object:
        """Replace each list of numbers in `value` with an array, if that changes no number."""
        if type(value) is dict:
            for key, item in cython.cast(dict, value).items():
                if type(item) is list or type(item) is dict:
                    value[key] = self.convert_lists(item)
            return value
        items: list = value
        if len(items) == 1 and type(items[0]) is int and 0 <= items[0] < self.placeholder_count:
            return self._make_integer_array(items[0])
        number_count: cython.Py_ssize_t = 0
        has_float: cython.bint = False
        has_large_integer: cython.bint = False
        index: cython.Py_ssize_t
        for index in range(len(items)):
            item = items[index]
            if type(item) is float:
                number_count, has_float = number_count + 1, True
            elif type(item) is int:
                number_count += 1
                has_large_integer |= abs(item) > MAX_EXACT_FLOAT
            elif type(item) is list or type(item) is dict:
                items[index] = self.convert_lists(item)
        if items and cnp.PyArray_CheckExact(items[0]):
            return stack_arrays(items)
        if not items or number_count < len(items) or (has_float and has_large_integer):
            return items
        try:
            return _make_float_array(items) if has_float else np.array(items, np.int64)
        except OverflowError:
            return items

    @cython.cfunc
    def _make_integer_array(self, index: cython.Py_ssize_t) -> cnp.ndarray:
        placeholder: Placeholder = self.placeholders[index]
        count: cnp.npy_intp = placeholder.end - placeholder.start
        array: cnp.ndarray = cnp.PyArray_SimpleNew(1, cython.address(count), cnp.NPY_INT64)
        integers = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(self.integers))
        memcpy(cnp.PyArray_DATA(array), integers + placeholder.start, 8 * count)
        return array


@cython.cfunc
def _make_float_array(items: list) -> cnp.ndarray:
    count: cnp.npy_intp = len(items)
    array: cnp.ndarray = cnp.PyArray_SimpleNew(1, cython.address(count), cnp.NPY_FLOAT64)
    values = cython.cast(cython.p_double, cnp.PyArray_DATA(array))
    index: cython.Py_ssize_t
    for index in range(count):
        values[index] = items[index]
    return array


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _write_placeholder(text: cython.p_uchar, index: cython.Py_ssize_t) -> cython.Py_ssize_t:
    """Write `[index]`, and return its length."""
    length: cython.Py_ssize_t = 3
    remainder: cython.Py_ssize_t = index
    while remainder >= 10:
        length, remainder = length + 1, remainder // 10
    text[0], text[length - 1] = ord("["), ord("]")
    offset: cython.Py_ssize_t
    for offset in range(length - 2, 0, -1):
        text[offset], index = ord("0") + index % 10, index // 10
    return length


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _reserve_item(
    items: cython.p_void, count: cython.Py_ssize_t, item_bytes: cython.size_t
) -> cython.p_void:
    """Return `items` with capacity for one more, or NULL. It doubles at each power of two."""
    return items if count & (count - 1) else realloc(items, max(1, 2 * count) * item_bytes)


def parse_lines(
    data: bytes, max_depth: cython.Py_ssize_t, decode_json: object, convert_row: object
) -> tuple:
    """Return the objects of the valid lines in `data`, and a tuple for each invalid line.

    A tuple contains the number of preceding rows, the line's index, its start and end offsets, and
    its nesting depth. `decode_json` is msgspec's function. `convert_row`, unless it is false,
    returns the row to keep, or raises `KeyError` if the line is invalid.
    """
    scanner: LineScanner = LineScanner(data)
    base = cython.cast(cython.p_char, scanner.text)
    rows: list = []
    invalid_lines: list = []
    index: cython.Py_ssize_t
    for index in range(scanner.line_count):
        line: Line = scanner.lines[index]
        row = None
        if line.depth <= max_depth and base[line.text_start] == ord("{"):
            size: cython.Py_ssize_t = line.text_end - line.text_start
            row = _decode_line(PyBytes_FromStringAndSize(base + line.text_start, size), decode_json)
        if row is not None:
            row = scanner.convert_lists(row)
        if row is not None and convert_row:
            try:
                row = convert_row(row)
            except KeyError:
                row = None
        if row is None:
            invalid_lines.append((len(rows), line.index, line.start, line.end, line.depth))
        else:
            rows.append(row)
    return rows, invalid_lines


@cython.cfunc
def _decode_line(text: bytes, decode_json: object) -> object:
    """Return the result of `json.loads`, or None if it rejects `text`."""
    try:
        return decode_json(text)
    except ValueError:
        pass
    try:  # Only the standard library accepts NaN, infinities and unpaired surrogates.
        return json.loads(text.decode())
    except ValueError:
        return None
