"""The `pack_sequences` stage, and the batches of its rows that Hugging Face models take."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array, as_host_array, is_tensor
from tfqueues._utils.arguments import as_count, as_integer
from tfqueues.data._kernels.sequence_packing import SequencePacker
from tfqueues.data._pipeline.blocks import ColumnarBlock, ElementBlock
from tfqueues.data._pipeline.collation import Collator, PaddingOptions
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import (
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Cursor,
    LeaseScopedReader,
    ReadResult,
    Stage,
    Transform,
    TransformCursor,
    add_stage_note,
)
from tfqueues.data._transforms.batch import Batch, PaddedBatch
from tfqueues.errors import InvalidArgumentError
from tfqueues.runners._leases import TrackedLease

# The time to place a document is proportional to `buffer_size`.
_MAX_BUFFER_SIZE = 1 << 14
# `cu_seq_lens` is int32.
_MAX_LENGTH = 2**31 - 1
_DOCUMENTS_PER_READ = 64


@dataclass(frozen=True, eq=False)
class PackSequences(Transform):
    kind = "pack_sequences"
    shardable = True
    length: int
    buffer_size: int
    """The number of segments among which best fit chooses, or 0 to concatenate."""
    field: str
    eos_id: int | None
    pad_id: int
    for_transformers: bool

    def open(self, context: Context) -> Cursor:
        return PackSequencesCursor(self, context)

    def cardinality(self) -> int:
        count = self.input.cardinality()
        return count if count in (0, INFINITE_CARDINALITY) else UNKNOWN_CARDINALITY


def make_pack_sequences_stage(
    upstream: Stage,
    length: int,
    strategy: str,
    *,
    field: str,
    eos_id: int | None,
    pad_id: int,
    buffer_size: int,
    for_transformers: bool,
) -> PackSequences:
    """Validate the arguments of `Dataset.pack_sequences`, and return its stage."""
    if strategy not in ("best_fit", "concatenate"):
        raise InvalidArgumentError(
            f"strategy must be 'best_fit' or 'concatenate', got {strategy!r}."
        )
    buffer_size = _as_bounded_count(buffer_size, "buffer_size", _MAX_BUFFER_SIZE)
    return PackSequences(
        upstream,
        length=_as_bounded_count(length, "length", _MAX_LENGTH),
        buffer_size=buffer_size if strategy == "best_fit" else 0,
        field=field,
        eos_id=None if eos_id is None else _as_token_id(eos_id, "eos_id"),
        pad_id=_as_token_id(pad_id, "pad_id"),
        for_transformers=bool(for_transformers),
    )


def _as_bounded_count(value: Any, parameter_name: str, maximum: int) -> int:
    if (count := as_count(value, parameter_name, 1)) > maximum:
        raise InvalidArgumentError(f"{parameter_name} must be at most {maximum}, got {count}.")
    return count


def _as_token_id(value: Any, parameter_name: str) -> int:
    if not -(2**63) <= (token_id := as_integer(value, parameter_name)) < 2**63:
        raise InvalidArgumentError(f"{parameter_name} must fit in int64, got {token_id}.")
    return token_id


class PackSequencesCursor(TransformCursor):
    """A document from a queue counts as received with the first row that contains a part of it."""

    reader_type = LeaseScopedReader

    def __init__(self, stage: PackSequences, context: Context) -> None:
        super().__init__(stage, context)
        self._name = stage.name
        self._returns_single_rows = stage.may_block() or stage.may_lease()
        self._packer = SequencePacker(
            stage.length,
            stage.buffer_size,
            stage.field,
            stage.for_transformers,
            stage.pad_id,
            stage.eos_id,
            partial(_convert_document, stage.field, stage.for_transformers),
        )

    def read(self, limit: int) -> ReadResult:
        if self._returns_single_rows:
            limit = 1
        try:
            while self._packer.row_count < limit:
                if not (block := self.input.read(_DOCUMENTS_PER_READ)):
                    self._packer.flush()
                    break
                self._add_documents(block, limit)
        except Exception as error:
            return self._take_rows(limit), error
        finally:
            self.input.leases.forward_arrived()
        return self._take_rows(limit)

    def _add_documents(self, block: ElementBlock, row_limit: int) -> None:
        documents, leases = iter(block), self.input.leases
        tag = leases.pop_arrived() if leases.arrived else None
        try:
            if not self._packer.add_documents(documents, row_limit, tag):
                self._forward_leases(tag)
        except Exception as error:
            self.input.unread_elements([*documents])
            self._forward_leases(tag)
            add_stage_note(error, self._name, self.input.position - 1)
            raise
        self.input.unread_elements([*documents])

    def _take_rows(self, limit: int) -> ElementBlock:
        tags: list[list[TrackedLease]] = []
        count = min(limit, self._packer.row_count)
        rows = ColumnarBlock(self._packer.take_rows(count, tags), count)
        for tag in tags:
            self._forward_leases(tag)
        return rows

    def _forward_leases(self, leases: list[TrackedLease] | None) -> None:
        """Forward `leases` and clear the list, which all segments of a document share."""
        if leases:
            self.input.leases.forward(leases)
            leases.clear()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"packer": list(map(_narrow_integers, self._packer.save()))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._packer.load(*state["packer"])


def _narrow_integers(array: Array | None) -> Array | None:
    """Return `array` with the smallest dtype that represents its values."""
    if array is None:
        return None
    low, high = array.min(initial=0), array.max(initial=0)
    for dtype in (np.uint16, np.int32):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return array.astype(dtype)
    return array


def _convert_document(field: str, has_labels: bool, document: Any) -> tuple[Array, Array | None]:
    """Return the tokens of `document`, and its own labels or None, as int64 vectors."""
    if not isinstance(document, Mapping):
        return _as_token_vector(document, "A document"), None
    if field not in document:
        raise InvalidArgumentError(
            f"The document has no key {field!r}, only {reprlib.repr(list(document))}. Pass the key "
            "of the tokens as field."
        )
    tokens = _as_token_vector(document[field], f"The field {field!r}")
    if not has_labels or document.get("labels") is None:
        return tokens, None
    labels = _as_token_vector(document["labels"], "The field 'labels'")
    if len(labels) != len(tokens):
        raise InvalidArgumentError(
            f"The document has {len(labels)} labels, but {len(tokens)} tokens."
        )
    return tokens, labels


def _as_token_vector(value: Any, description: str) -> Array:
    if isinstance(value, list | tuple | range):
        # NumPy would convert booleans among integers, and reject ragged lists with its own message.
        is_flat = all(cls is int or issubclass(cls, np.integer) for cls in set(map(type, value)))
        array = np.array(value) if is_flat else None
    else:
        array = as_host_array(value) if is_tensor(value) else None
    if array is None:
        actual = reprlib.repr(value)
    elif array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        actual = f"{array.dtype}{list(array.shape)}"
    elif array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        actual = f"the token {array.max()}, which does not fit in int64"
    else:
        return np.require(array, np.int64, ["C", "A", "E"])
    raise InvalidArgumentError(f"{description} must be a vector of integer tokens, got {actual}.")


@dataclass(frozen=True, eq=False)
class PackedBatch(Batch):
    """Batches packed rows, and adds the arguments that keep attention within each segment."""

    def make_batch(self, block: ElementBlock, collator: Collator) -> Any:
        return add_attention_arguments(super().make_batch(block, collator))


@dataclass(frozen=True, eq=False)
class PackedPaddedBatch(PackedBatch, PaddedBatch):
    """The same for `padded_batch`."""


def add_attention_arguments(batch: Any) -> Any:
    """Return `batch` with the offsets of its sequences. The padding of a row is one sequence."""
    # A stage after `pack_sequences` may have changed the structure of the rows.
    if not isinstance(batch, dict) or np.ndim(batch.get("segment_ids", ())) != 2:
        return batch
    segment_ids = as_host_array(batch["segment_ids"])
    is_start = np.ones(segment_ids.size + 1, bool)
    row_starts = is_start[:-1].reshape(segment_ids.shape)
    np.not_equal(segment_ids[:, 1:], segment_ids[:, :-1], out=row_starts[:, 1:])
    offsets = np.flatnonzero(is_start).astype(np.int32)
    max_length = int(np.diff(offsets).max(initial=0))
    return batch | {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets.copy(),
        "max_length_q": max_length,
        "max_length_k": max_length,
        # With a key-value cache, a model does not derive its attention mask from `position_ids`.
        "use_cache": False,
    }


def make_batch_stage(
    upstream: Stage, size: int, drop_remainder: bool, padding: PaddingOptions | None = None
) -> Batch:
    """Return the stage of `Dataset.batch`, or with `padding`, of `Dataset.padded_batch`."""
    is_packed = yields_rows_for_transformers(upstream)
    if padding is None:
        return (PackedBatch if is_packed else Batch)(upstream, (size,), drop_remainder)
    stage_type = PackedPaddedBatch if is_packed else PaddedBatch
    return stage_type(upstream, (size,), drop_remainder, padding)


def yields_rows_for_transformers(stage: Stage) -> bool:
    """Return whether `stage` yields unbatched rows of `pack_sequences(for_transformers=True)`."""
    if isinstance(stage, PackSequences):
        return stage.for_transformers
    return not isinstance(stage, Batch) and any(map(yields_rows_for_transformers, stage.inputs))
