"""Ops on the bytes of an array."""

from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import BYTES, as_dtype
from tfqueues._utils.imports import import_extra
from tfqueues.array_ops._kernels.strided import as_contiguous, copy_array
from tfqueues.array_ops._operands import as_tensor, convert_operand
from tfqueues.array_ops._validation import check_choice, check_numbers, check_rank
from tfqueues.errors import InvalidArgumentError

_DIGEST_DTYPE = np.dtype("<u8")


def bitcast(input: Any, type: Any) -> Array:
    """Reinterpret the bytes of an array as another dtype.

    Args:
        input: An array of numbers or booleans.
        type: The numeric dtype of the result. A narrower dtype adds a last axis, and a wider one
            removes the last axis, whose size must be the ratio of the item sizes.

    Returns:
        A copy of the bytes of `input`, as an array of dtype `type`.

    Raises:
        InvalidArgumentError: `type` is wider, and the last axis of `input` has the wrong size.
        TypeError: The dtype of `input`, or `type`, is not numeric.
    """
    array = as_tensor(input, "bitcast", "input")
    dtype = as_dtype(type)
    check_numbers(array, "bitcast", with_bools=True)
    check_numbers(np.empty(0, dtype), "bitcast")
    if dtype.itemsize == array.itemsize:
        return copy_array(array).view(dtype)
    if dtype.itemsize < array.itemsize:
        return copy_array(array)[..., None].view(dtype)
    size_ratio = dtype.itemsize // array.itemsize
    if array.shape[-1:] != (size_ratio,):
        raise InvalidArgumentError(
            f"bitcast: from {array.dtype} to {dtype}, the last size must be {size_ratio}; "
            f"got the shape {list(array.shape)}."
        )
    return copy_array(array).view(dtype)[..., 0]


def fingerprint(data: Any, method: str = "farmhash64") -> Array:
    """Compute a 64-bit FarmHash fingerprint of each row. The hash is not cryptographic.

    Args:
        data: An array of numbers, booleans or strings, of rank 1 or more.
        method: The hash function, which must be "farmhash64".

    Returns:
        A uint8 array of shape `[len(data), 8]`.

    Raises:
        InvalidArgumentError: `data` is a scalar, or `method` is unknown.
        NotFoundError: The `array-ops` extra is not installed.
        TypeError: `data` holds values other than numbers, booleans and strings.
    """
    op_name = "fingerprint"
    digest = import_extra("farmhash", "array-ops").Fingerprint64
    check_choice(method, ("farmhash64",), op_name, "method", "farmhash64")
    array = as_tensor(data, op_name, "data")
    check_rank(array, 1, None, op_name, "data")
    row_count = len(array)
    if array.dtype.kind in "OSTU":
        strings = convert_operand(array, BYTES, op_name, "data").reshape(-1).tolist()
        array = np.fromiter(map(digest, strings), _DIGEST_DTYPE, len(strings))
        if len(strings) == row_count:
            return array.view(np.uint8).reshape(row_count, 8)
    else:
        check_numbers(array, op_name, with_bools=True)
    data_bytes = as_contiguous(array).reshape(-1).view(np.uint8).data
    row_bytes = len(data_bytes) // max(row_count, 1)
    digests = [
        digest(data_bytes[row * row_bytes : (row + 1) * row_bytes]) for row in range(row_count)
    ]
    return np.array(digests, _DIGEST_DTYPE).view(np.uint8).reshape(row_count, 8)
