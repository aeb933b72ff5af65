"""Validation of the arguments of a `Batcher` that determine its batches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tfqueues._specs.collation import BatchLimits
from tfqueues._specs.element import make_declared_spec
from tfqueues._specs.shapes import as_shapes
from tfqueues._utils.arguments import as_count
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.batching._kernels.formats import FormatTable
from tfqueues.resources.batching._options import BatchOptions, FormatFactory
from tfqueues.runners._executor import MAX_WORKERS


def check_choice(value: object, parameter_name: str, *choices: str) -> None:
    if value not in choices:
        expected = " or ".join(map(repr, choices))
        raise InvalidArgumentError(f"{parameter_name} must be {expected}, got {value!r}.")


def as_worker_count(value: Any, parameter_name: str) -> int:
    if (count := as_count(value, parameter_name, 1)) > MAX_WORKERS:
        raise InvalidArgumentError(f"{parameter_name} must be at most {MAX_WORKERS}, got {value}.")
    return count


def as_item_list(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | Mapping):
        raise TypeError(f"items must be a list of requests, got a {type(items).__name__}.")
    return list(items)


def make_batch_options(
    limits: BatchLimits,
    batch_sizes: Sequence[int] | None,
    padding_side: str,
    pad_to_bucket: bool,
    pad_to_multiple: int | None,
    concatenate: bool,
) -> BatchOptions:
    check_choice(padding_side, "padding_side", "right", "left")
    sizes: tuple[int, ...] = ()
    if batch_sizes is not None:
        sizes = tuple(sorted({as_count(size, "An item of batch_sizes", 1) for size in batch_sizes}))
        if not sizes or sizes[-1] > limits.size:
            raise InvalidArgumentError(
                f"batch_sizes must have sizes up to max_batch_size={limits.size}, "
                f"got {list(sizes)}."
            )
        limits = replace(limits, size=sizes[-1])
    if concatenate and (sizes or padding_side == "left" or pad_to_bucket or pad_to_multiple):
        raise InvalidArgumentError(
            "concatenate=True adds no padding, so it excludes batch_sizes, padding_side, "
            "pad_to_bucket and pad_to_multiple."
        )
    return BatchOptions(
        **vars(limits),
        batch_sizes=sizes,
        pads_left=padding_side == "left",
        pads_to_bucket=bool(pad_to_bucket),
        concatenates=bool(concatenate),
        sorts_by_length=not (limits.boundaries or concatenate),
    )


def make_format_table(
    display_name: str,
    factory: FormatFactory,
    has_pad: bool,
    example: Any,
    dtypes: Any,
    shapes: Any,
    names: Any,
) -> FormatTable:
    if dtypes is None and shapes is None and names is None:
        return factory.make_table(None if example is None else factory.infer_declared_spec(example))
    if example is not None or has_pad or dtypes is None or shapes is None:
        raise InvalidArgumentError(
            f"{display_name}: pass either example= and pad=, or both dtypes= and shapes=. "
            "For requests of any type, pass example=object."
        )
    return factory.make_table(make_declared_spec(display_name, dtypes, as_shapes(shapes), names))
