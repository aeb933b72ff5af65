from typing import Any, Literal, SupportsFloat, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

from tfqueues.resources.replay._kernels.sampling import NStepSample, ReplaySample, SequenceSample
from tfqueues.resources.replay._kernels.store import ReplayStore

@disjoint_base
class ReplayBufferCore:
    def __init__(self, store: ReplayStore) -> None: ...
    @property
    def _store(self) -> ReplayStore: ...
    def add(
        self, element: Any, priority: SupportsFloat | None = None, timeout: float | None = None
    ) -> int: ...
    def add_many(
        self, elements: Any, priorities: ArrayLike | None = None, timeout: float | None = None
    ) -> NDArray[np.int64]: ...
    @overload
    def sample(
        self,
        n: SupportsIndex,
        timeout: float | None = None,
        *,
        min_size: SupportsIndex | None = None,
        beta: SupportsFloat | None = None,
        return_lengths: Literal[False] = False,
    ) -> ReplaySample: ...
    @overload
    def sample(
        self,
        n: SupportsIndex,
        timeout: float | None = None,
        *,
        min_size: SupportsIndex | None = None,
        beta: SupportsFloat | None = None,
        return_lengths: Literal[True],
    ) -> tuple[ReplaySample, Any]: ...
    @overload
    def sample_n_step(
        self,
        n: SupportsIndex,
        n_steps: SupportsIndex,
        gamma: SupportsFloat,
        *,
        timeout: float | None = None,
        min_size: SupportsIndex | None = None,
        beta: SupportsFloat | None = None,
        return_lengths: Literal[False] = False,
    ) -> NStepSample: ...
    @overload
    def sample_n_step(
        self,
        n: SupportsIndex,
        n_steps: SupportsIndex,
        gamma: SupportsFloat,
        *,
        timeout: float | None = None,
        min_size: SupportsIndex | None = None,
        beta: SupportsFloat | None = None,
        return_lengths: Literal[True],
    ) -> tuple[NStepSample, Any]: ...
    @overload
    def sample_sequences(
        self,
        n: SupportsIndex,
        length: SupportsIndex,
        *,
        timeout: float | None = None,
        min_size: SupportsIndex | None = None,
        beta: SupportsFloat | None = None,
        return_lengths: Literal[False] = False,
    ) -> SequenceSample: ...
    @overload
    def sample_sequences(
        self,
        n: SupportsIndex,
        length: SupportsIndex,
        *,
        timeout: float | None = None,
        min_size: SupportsIndex | None = None,
        beta: SupportsFloat | None = None,
        return_lengths: Literal[True],
    ) -> tuple[SequenceSample, Any]: ...
    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> int: ...
    def size(self) -> int: ...
    def __len__(self) -> int: ...
    def __bool__(self) -> bool: ...
