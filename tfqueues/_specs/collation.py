"""Options for collating single requests or examples into padded batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tfqueues._specs.element import ElementSpec, infer_spec, prefix_errors
from tfqueues._specs.padding import Padding, make_padding
from tfqueues._specs.shapes import with_unknown_axes
from tfqueues._utils.arguments import UNBOUNDED, as_count
from tfqueues.errors import InvalidArgumentError


@dataclass(frozen=True)
class Collation:
    """Padding options, from which an element spec and its `Padding` are derived."""

    display_name: str
    pad: bool | Sequence[int]
    """The axes whose sizes may vary. True selects axis 0."""
    padding_values: Any
    pad_to_multiple: int | None
    infers_objects: bool = True
    """Whether a leaf that cannot be copied is stored by reference, instead of being rejected."""

    def infer_padded_spec(self, example: Any) -> tuple[ElementSpec, Padding]:
        """Infer the spec of `example`, with the axes in `pad` unknown, and build its padding."""
        spec = infer_spec(
            self.display_name, example, list_is_array=True, infers_objects=self.infers_objects
        )
        axes = ((0,) if self.pad else ()) if isinstance(self.pad, bool) else self.pad
        with prefix_errors(f"{self.display_name}, pad"):
            shapes = [
                with_unknown_axes(component.shape or (), axes) for component in spec.components
            ]
        return self.attach_padding(spec.with_shapes(shapes))

    def attach_padding(self, spec: ElementSpec) -> tuple[ElementSpec, Padding]:
        """Return `spec` and the padding that these options define for it."""
        return spec, make_padding(spec, self.padding_values, self.pad_to_multiple)


@dataclass(frozen=True)
class BatchLimits:
    """The limits on the size of a batch, and its length buckets."""

    size: int
    """The maximum number of rows."""
    tokens: int
    """The maximum of the row count times the padded length."""
    boundaries: tuple[int, ...]
    """Lengths up to and including each boundary share a bucket."""

    @property
    def needs_lengths(self) -> bool:
        """Whether batching depends on the length of each element."""
        return bool(self.boundaries) or self.tokens != UNBOUNDED


def make_batch_limits(size: Any, parameter_name: str, max_tokens: Any, buckets: Any) -> BatchLimits:
    """Validate the limits. `parameter_name` is the name of `size` in error messages."""
    boundaries = tuple(
        as_count(boundary, "A bucket boundary") for boundary in (() if buckets is None else buckets)
    )
    if list(boundaries) != sorted(set(boundaries)):
        raise InvalidArgumentError(f"buckets must be increasing lengths, got {list(boundaries)}.")
    tokens = UNBOUNDED if max_tokens is None else as_count(max_tokens, "max_tokens", 1)
    return BatchLimits(as_count(size, parameter_name, 1), tokens, boundaries)
