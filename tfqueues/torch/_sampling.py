"""Inspection of samplers, and faster index generation for PyTorch's own."""

import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

# A state lists at most this many indices of a sampler that may not repeat its order.
MAX_RECORDED_INDICES = 1 << 24

_INTEGER_TYPES = int, np.integer
_PREDETERMINED_TYPES = frozenset(
    [
        *(data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
        *(data.DistributedSampler, data.dataloader._InfiniteConstantSampler),
        *(list, tuple, range, np.ndarray, torch.Tensor),
    ]
)


def list_samplers(index_sampler: Any) -> list[Any]:
    """Return `index_sampler` and the samplers that it wraps, outermost first."""
    samplers = [index_sampler]
    for sampler in samplers:
        attributes = getattr(sampler, "__dict__", {})
        for name in "batch_sampler", "sampler":
            inner = attributes.get(name)
            if inner is not None and not any(inner is other for other in samplers):
                samplers.append(inner)
    return samplers


def get_epochs(owners: Iterable[Any]) -> list[int | None]:
    """Return the number that `set_epoch` has set on each sampler or dataset, if it is visible."""
    epochs = []
    for owner in owners:
        epoch = getattr(owner, "epoch", None) if hasattr(owner, "set_epoch") else None
        epochs.append(int(epoch) if isinstance(epoch, _INTEGER_TYPES) else None)
    return epochs


def set_epochs(owners: list[Any], epochs: list[int | None]) -> None:
    """Apply the result of `get_epochs`. The lists are aligned at their innermost entries."""
    for owner, epoch in zip(reversed(owners), reversed(epochs), strict=False):
        if epoch is not None and get_epochs([owner])[0] not in (None, epoch):
            owner.set_epoch(epoch)


def is_predetermined(index_sampler: Any) -> bool:
    """Return whether the first read fixes the order, and only the last has a further effect."""
    sampler = index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler
    if type(sampler) is data.RandomSampler:
        return sampler.generator is None or _is_permutation(sampler)
    return type(sampler) in _PREDETERMINED_TYPES


def can_read_ahead(index_sampler: Any) -> bool:
    """Return whether the time of a read has no effect, except for the first and the last ones."""
    while _get_accelerate_name(index_sampler) in ("BatchSamplerShard", "SkipBatchSampler"):
        index_sampler = index_sampler.batch_sampler
    is_batched = type(index_sampler) is data.BatchSampler
    if is_batched and _get_accelerate_name(index_sampler.sampler) == "SeedableRandomSampler":
        return _is_permutation(index_sampler.sampler)
    return is_predetermined(index_sampler)


def _get_accelerate_name(sampler: Any) -> str | None:
    cls = type(sampler)
    return cls.__name__ if cls.__module__ == "accelerate.data_loader" else None


def _is_permutation(sampler: Any) -> bool:
    return not sampler.replacement and 0 < sampler.num_samples == len(sampler.data_source)


def shuffles_with_global_generator(index_sampler: Any) -> bool:
    """Return whether `index_sampler` is that of `shuffle=True` without a `generator`."""
    sampler = index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler
    return type(sampler) is data.RandomSampler and sampler.generator is None


def make_fast_iterator(index_sampler: Any) -> Iterator[list[int]] | None:
    """Return a faster equivalent of `iter(index_sampler)`, if there is one."""
    if type(index_sampler) is data.BatchSampler:
        sampler = index_sampler.sampler
        if type(sampler) is data.RandomSampler and _is_permutation(sampler):
            return _iter_shuffled(sampler, index_sampler.batch_size, index_sampler.drop_last)
    return None


def _iter_shuffled(sampler: Any, batch_size: int, drop_last: bool) -> Iterator[list[int]]:
    """Make the same draws as `RandomSampler`, but convert one batch of indices at a time."""
    length, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator()
        generator.manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    order = torch.randperm(length, generator=generator).numpy(force=True)
    full_length = length - length % batch_size
    for start in range(0, full_length, batch_size):
        yield order[start : start + batch_size].tolist()
    if sampler.generator is not None:  # `RandomSampler` ends with a permutation that it discards.
        torch.randperm(length, generator=generator)
    if full_length < length and not drop_last:
        yield order[full_length:].tolist()


def _as_builtin(request: Any) -> Any:
    return request.tolist() if hasattr(request, "tolist") else request


class IndexHistory:
    """The indices that a sampler has yielded in an epoch, in case it cannot repeat their order."""

    def __init__(self, state: Mapping[str, bytes] | None = None) -> None:
        self._indices: array.array[int] | None = array.array(
            "I", state["indices"] if state else b""
        )
        # The number of indices before each request, and after the last one.
        self._offsets = array.array("I", state["offsets"] if state else [0])

    def add_request(self, request: Any) -> None:
        if self._indices is not None:
            try:
                request = _as_builtin(request)
                self._indices.extend(request if type(request) is list else [request])
                self._offsets.append(len(self._indices))
            except (TypeError, OverflowError):  # The keys are not row numbers.
                self._indices = None
            if self._offsets[-1] > MAX_RECORDED_INDICES:
                self._indices = None

    def get_state(self, request_count: int) -> dict[str, bytes] | None:
        if self._indices is None or request_count >= len(self._offsets):
            return None
        indices = self._indices[: self._offsets[request_count]].tobytes()
        offsets = self._offsets[: request_count + 1].tobytes()
        return {"indices": indices, "offsets": offsets} if indices else None

    def remove_indices(self, requests: Iterator[Any], index_sampler: Any) -> Iterator[Any]:
        """Yield `requests` without the recorded indices, each removed as often as it occurs."""
        counts = Counter(self._indices)

        def is_new(index: Any) -> bool:
            counts[int(index)] -= 1
            return counts[int(index)] < 0

        def iter_remaining() -> Iterator[Any]:
            if type(index_sampler) is data.BatchSampler:
                indices = filter(is_new, chain.from_iterable(requests))
                min_size = index_sampler.batch_size if index_sampler.drop_last else 1
                while len(batch := list(islice(indices, index_sampler.batch_size))) >= min_size:
                    yield batch
            for request in requests:
                if type(_as_builtin(request)) is not list:
                    yield from filter(is_new, [request])
                elif batch := list(filter(is_new, request)):
                    yield batch

        return iter_remaining()
