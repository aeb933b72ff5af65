"""Stacking sparse tensors into a batch, and splitting such a batch into rows."""

from collections.abc import Sequence

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.sparse import SparseTensor
from tfqueues.errors import InvalidArgumentError


def stack_sparse(rows: Sequence[SparseTensor]) -> SparseTensor:
    """Stack `rows` on a new first axis. Every other dimension is the maximum over the rows."""
    if len(ranks := {len(row.dense_shape) for row in rows}) > 1:
        raise InvalidArgumentError(f"Sparse tensors of ranks {sorted(ranks)} cannot be batched.")
    row_indices = np.repeat(np.arange(len(rows)), [len(row.values) for row in rows])
    indices = np.column_stack([row_indices, np.concatenate([row.indices for row in rows])])
    # An empty row may have a default dtype, which must not affect the result's.
    values = np.concatenate([row.values for row in rows if len(row.values)] or [rows[0].values])
    row_shape = np.max([row.dense_shape for row in rows], axis=0)
    return SparseTensor(indices, values, np.array([len(rows), *row_shape], np.int64))


def split_sparse(batch: SparseTensor) -> list[SparseTensor]:
    """Return one sparse tensor for each index of the first axis of `batch`."""
    indices, values, shape = map(np.asarray, batch)
    order = np.argsort(indices[:, 0], kind="stable")
    row_ends = np.searchsorted(indices[order, 0], np.arange(shape[0]), "right")
    rows = np.split(order, row_ends)[:-1]
    return [SparseTensor(indices[row, 1:], values[row], shape[1:].copy()) for row in rows]


def as_sparse(array: Array) -> SparseTensor:
    """Return a sparse tensor with an entry for every item of `array`, including zeros."""
    indices = np.indices(array.shape, np.int64).reshape(array.ndim, array.size).T
    return SparseTensor(indices, array.reshape(-1), np.array(array.shape, np.int64))
