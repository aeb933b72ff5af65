"""Slicing in TensorFlow's encoding: vectors of bounds, and masks with one bit for each entry."""

from typing import Any, TypedDict, Unpack

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.array_ops._fill import make_zero_array
from tfqueues.array_ops._kernels.strided import copy_array, copy_into
from tfqueues.array_ops._operands import as_int, as_ints, as_target, as_tensor, convert_operand
from tfqueues.array_ops._validation import check_shape
from tfqueues.errors import InvalidArgumentError


class Masks(TypedDict, total=False):
    """The mask arguments of `strided_slice`, which the other slicing ops take as keywords."""

    begin_mask: int
    end_mask: int
    ellipsis_mask: int
    new_axis_mask: int
    shrink_axis_mask: int


def strided_slice(
    input_: Any,
    begin: Any,
    end: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    r"""Copy the slice `input_[begin[0]:end[0]:strides[0], ...]`, as modified by the masks.

    Args:
        input\_: The array to slice.
        begin: The start index of each slice entry.
        end: The exclusive end index of each slice entry.
        strides: The non-zero step of each slice entry. None selects steps of 1.
        begin_mask: If bit `i` is set, `begin[i]` is ignored, as in `[:end]`.
        end_mask: If bit `i` is set, `end[i]` is ignored, as in `[begin:]`.
        ellipsis_mask: If bit `i` is set, entry `i` is `...`. At most one bit can be set.
        new_axis_mask: If bit `i` is set, entry `i` inserts an axis of size 1.
        shrink_axis_mask: If bit `i` is set, entry `i` is the index `begin[i]`, which removes the
            axis.

    Returns:
        A copy of the slice.

    Raises:
        InvalidArgumentError: The three vectors differ in length or have too many entries, a stride
            is invalid, `ellipsis_mask` has several bits set, or a single index is out of range.
    """
    op_name = "strided_slice"
    array = as_tensor(input_, op_name, "input_")
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return copy_array(_make_slice_view(op_name, array, begin, end, strides, *masks))


def strided_slice_assign(
    ref: Array, begin: Any, end: Any, strides: Any, value: Any, **masks: Unpack[Masks]
) -> Array:
    """Write to a slice of an array in place.

    Args:
        ref: A writable NumPy array.
        begin: The start index of each slice entry.
        end: The exclusive end index of each slice entry.
        strides: The non-zero step of each slice entry. None selects steps of 1.
        value: The new values, which are broadcast to the shape of the slice.
        **masks: The bit masks of `strided_slice`, such as `begin_mask`.

    Returns:
        `ref` itself.

    Raises:
        InvalidArgumentError: `ref` is read-only, the slice is invalid for `strided_slice`, or
            `value` cannot be broadcast to it. `ref` is then unchanged.
        TypeError: `ref` is not a NumPy array, or `value` cannot be converted to its dtype.
    """
    op_name = "strided_slice_assign"
    _assign_to_view(
        _make_slice_view(op_name, as_target(ref, op_name, "ref"), begin, end, strides, **masks),
        value,
        op_name,
    )
    return ref


def tensor_strided_slice_update(
    input: Any, begin: Any, end: Any, strides: Any, value: Any, **masks: Unpack[Masks]
) -> Array:
    """Copy an array, and write to a slice of the copy.

    Args:
        input: The array to copy.
        begin: The start index of each slice entry.
        end: The exclusive end index of each slice entry.
        strides: The non-zero step of each slice entry. None selects steps of 1.
        value: The new values, which are broadcast to the shape of the slice.
        **masks: The bit masks of `strided_slice`, such as `begin_mask`.

    Returns:
        An array with the shape and dtype of `input`.

    Raises:
        InvalidArgumentError: The slice is invalid for `strided_slice`, or `value` cannot be
            broadcast to it.
        TypeError: `value` cannot be converted to the dtype of `input`.
    """
    op_name = "tensor_strided_slice_update"
    result = copy_array(as_tensor(input, op_name, "input"))
    _assign_to_view(_make_slice_view(op_name, result, begin, end, strides, **masks), value, op_name)
    return result


def strided_slice_grad(
    shape: Any, begin: Any, end: Any, strides: Any, dy: Any, **masks: Unpack[Masks]
) -> Array:
    """Compute the gradient of `strided_slice`.

    Args:
        shape: The shape of the array that was sliced.
        begin: The start index of each slice entry.
        end: The exclusive end index of each slice entry.
        strides: The non-zero step of each slice entry. None selects steps of 1.
        dy: The gradient of the slice, with the shape of the slice.
        **masks: The bit masks of `strided_slice`, such as `begin_mask`.

    Returns:
        An array of `shape` that holds `dy` in the slice, and zeros elsewhere.

    Raises:
        InvalidArgumentError: `shape` is malformed, the slice is invalid for `strided_slice`, or
            `dy` has the wrong shape.
    """
    op_name = "strided_slice_grad"
    gradient = as_tensor(dy, op_name, "dy")
    result = make_zero_array(as_ints(shape, op_name, "shape"), gradient)
    view = _make_slice_view(op_name, result, begin, end, strides, **masks)
    check_shape(gradient, view.shape, op_name, "dy")
    copy_into(view, gradient)
    return result


def _assign_to_view(view: Array, value: Any, op_name: str) -> None:
    source = convert_operand(value, view.dtype, op_name, "value", view)
    if np.may_share_memory(view, source):
        source = copy_array(source)
    if source.ndim and source.shape != view.shape:
        try:
            source = np.broadcast_to(source, view.shape)
        except ValueError:
            check_shape(source, view.shape, op_name, "value")
    copy_into(view, source)


def _make_slice_view(
    op_name: str,
    array: Array,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    starts, stops = as_ints(begin, op_name, "begin"), as_ints(end, op_name, "end")
    steps = (1,) * len(starts) if strides is None else as_ints(strides, op_name, "strides")
    if not len(starts) == len(stops) == len(steps):
        raise InvalidArgumentError(
            f"{op_name}: begin, end and strides must have the same length, "
            f"got {len(starts)}, {len(stops)} and {len(steps)}."
        )
    try:
        any_mask = begin_mask | end_mask | ellipsis_mask | new_axis_mask | shrink_axis_mask
    except (TypeError, ValueError, OverflowError):
        any_mask = None
    if type(any_mask) is not int:
        mask_values = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
        masks = [
            0 if mask is None else as_int(mask, op_name, name)
            for mask, name in zip(mask_values, Masks.__annotations__, strict=True)
        ]
        return _make_slice_view(op_name, array, starts, stops, steps, *masks)
    if ellipsis_mask & (ellipsis_mask - 1):
        raise InvalidArgumentError(f"{op_name}: ellipsis_mask has more than one bit set.")
    key: list[Any] = []
    for index, step in enumerate(steps):
        bit = 1 << index
        if step and not any_mask & bit:
            key.append(slice(starts[index], stops[index], step))
        elif ellipsis_mask & bit:
            key.append(...)
        elif new_axis_mask & bit:
            key.append(None)
        elif step == 0 or (step < 0 and shrink_axis_mask & bit):
            raise InvalidArgumentError(f"{op_name}: strides[{index}] cannot be {step}.")
        elif shrink_axis_mask & bit:
            key.append(starts[index])
        else:
            start = None if begin_mask & bit else starts[index]
            key.append(slice(start, None if end_mask & bit else stops[index], step))
    if not ellipsis_mask & ((1 << len(key)) - 1):
        key.append(...)  # The result is then an array even if it has rank 0.
    try:
        view: Array = array[tuple(key)]
    except (IndexError, OverflowError) as error:
        raise InvalidArgumentError(f"{op_name}: {error}.") from None
    return view
