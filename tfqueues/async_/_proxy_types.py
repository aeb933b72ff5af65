"""Static types of the async proxies that `wrap` generates. Only type checkers import this module.

Each class lists every member in the method table of its resource, with the resource's signatures.
"""

from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from tfqueues._specs.dtypes import DType
from tfqueues._specs.shapes import Shape
from tfqueues.async_._proxy import AsyncResource, get_sync_length
from tfqueues.async_._waiting import make_async_method
from tfqueues.resources import (
    Barrier,
    ConditionalAccumulator,
    Latest,
    ReplayBuffer,
    SampleStore,
    SparseConditionalAccumulator,
    Stack,
    TensorArray,
)
from tfqueues.sessions import MapStagingArea, StagingArea

ResourceT_co = TypeVar("ResourceT_co", covariant=True)

NonQueueResource = (
    Barrier
    | ConditionalAccumulator
    | Latest
    | MapStagingArea
    | ReplayBuffer
    | SampleStore
    | SparseConditionalAccumulator
    | Stack
    | StagingArea
    | TensorArray
)


class _AsyncStatefulResource(AsyncResource[ResourceT_co]):
    """The members that have the same signature in every resource."""

    name: str
    is_closed = make_async_method(Latest.is_closed)
    state_dict = make_async_method(Latest.state_dict)
    load_state_dict = make_async_method(Latest.load_state_dict)


class AsyncBarrier(_AsyncStatefulResource[Barrier]):
    dtypes: list[DType]
    max_incomplete: int
    shapes: list[Shape] | None
    close = make_async_method(Barrier.close)
    expire = make_async_method(Barrier.expire)
    fail = make_async_method(Barrier.fail)
    incomplete = make_async_method(Barrier.incomplete)
    incomplete_size = make_async_method(Barrier.incomplete_size)
    insert_many = make_async_method(Barrier.insert_many)
    ready_size = make_async_method(Barrier.ready_size)
    statistics = make_async_method(Barrier.statistics)
    take_many = make_async_method(Barrier.take_many)


class AsyncStagingArea(_AsyncStatefulResource[StagingArea]):
    capacity: int
    dtypes: list[DType]
    memory_limit: int
    names: list[Any] | None
    shapes: list[Shape] | None
    clear = make_async_method(StagingArea.clear)
    close = make_async_method(StagingArea.close)
    fail = make_async_method(StagingArea.fail)
    get = make_async_method(StagingArea.get)
    peek = make_async_method(StagingArea.peek)
    put = make_async_method(StagingArea.put)
    size = make_async_method(StagingArea.size)
    statistics = make_async_method(StagingArea.statistics)


class AsyncMapStagingArea(_AsyncStatefulResource[MapStagingArea]):
    capacity: int
    dtypes: list[DType]
    max_incomplete: int
    memory_limit: int
    names: list[Any] | None
    ordered: bool
    shapes: list[Shape] | None
    clear = make_async_method(MapStagingArea.clear)
    close = make_async_method(MapStagingArea.close)
    expire = make_async_method(MapStagingArea.expire)
    fail = make_async_method(MapStagingArea.fail)
    get = make_async_method(MapStagingArea.get)
    incomplete = make_async_method(MapStagingArea.incomplete)
    incomplete_size = make_async_method(MapStagingArea.incomplete_size)
    peek = make_async_method(MapStagingArea.peek)
    put = make_async_method(MapStagingArea.put)
    size = make_async_method(MapStagingArea.size)
    statistics = make_async_method(MapStagingArea.statistics)


class AsyncConditionalAccumulator(_AsyncStatefulResource[ConditionalAccumulator]):
    dtype: DType
    global_step: int
    apply_grad = make_async_method(ConditionalAccumulator.apply_grad)
    close = make_async_method(ConditionalAccumulator.close)
    fail = make_async_method(ConditionalAccumulator.fail)
    num_accumulated = make_async_method(ConditionalAccumulator.num_accumulated)
    set_global_step = make_async_method(ConditionalAccumulator.set_global_step)
    statistics = make_async_method(ConditionalAccumulator.statistics)
    take_grad = make_async_method(ConditionalAccumulator.take_grad)


class AsyncSparseConditionalAccumulator(_AsyncStatefulResource[SparseConditionalAccumulator]):
    dtype: DType
    global_step: int
    apply_grad = make_async_method(SparseConditionalAccumulator.apply_grad)
    apply_indexed_slices_grad = make_async_method(
        SparseConditionalAccumulator.apply_indexed_slices_grad
    )
    close = make_async_method(SparseConditionalAccumulator.close)
    fail = make_async_method(SparseConditionalAccumulator.fail)
    num_accumulated = make_async_method(SparseConditionalAccumulator.num_accumulated)
    set_global_step = make_async_method(SparseConditionalAccumulator.set_global_step)
    statistics = make_async_method(SparseConditionalAccumulator.statistics)
    take_grad = make_async_method(SparseConditionalAccumulator.take_grad)
    take_indexed_slices_grad = make_async_method(
        SparseConditionalAccumulator.take_indexed_slices_grad
    )


class AsyncTensorArray(_AsyncStatefulResource[TensorArray]):
    dtype: DType
    dynamic_size: bool
    element_shape: Shape | None
    close = make_async_method(TensorArray.close)
    concat = make_async_method(TensorArray.concat)
    gather = make_async_method(TensorArray.gather)
    grad = make_async_method(TensorArray.grad)
    grad_with_shape = make_async_method(TensorArray.grad_with_shape)
    read = make_async_method(TensorArray.read)
    size = make_async_method(TensorArray.size)
    stack = make_async_method(TensorArray.stack)
    statistics = make_async_method(TensorArray.statistics)

    if TYPE_CHECKING:  # `make_async_method` cannot resolve the `Self` that these methods return.

        async def identity(self) -> TensorArray: ...
        async def scatter(self, indices: Any, value: Any) -> TensorArray: ...
        async def split(self, value: Any, lengths: Any) -> TensorArray: ...
        async def unstack(self, value: Any) -> TensorArray: ...
        async def write(self, index: SupportsIndex, value: Any) -> TensorArray: ...


class AsyncStack(_AsyncStatefulResource[Stack]):
    dtype: DType
    max_size: int | None
    close = make_async_method(Stack.close)
    pop = make_async_method(Stack.pop)
    push = make_async_method(Stack.push)
    size = make_async_method(Stack.size)
    statistics = make_async_method(Stack.statistics)
    __len__ = get_sync_length


class AsyncReplayBuffer(_AsyncStatefulResource[ReplayBuffer]):
    capacity: int
    dtypes: list[DType]
    names: list[Any] | None
    prioritized: bool
    shapes: list[Shape]
    add = make_async_method(ReplayBuffer.add)
    add_many = make_async_method(ReplayBuffer.add_many)
    close = make_async_method(ReplayBuffer.close)
    fail = make_async_method(ReplayBuffer.fail)
    sample = make_async_method(ReplayBuffer.sample)
    sample_n_step = make_async_method(ReplayBuffer.sample_n_step)
    sample_sequences = make_async_method(ReplayBuffer.sample_sequences)
    size = make_async_method(ReplayBuffer.size)
    statistics = make_async_method(ReplayBuffer.statistics)
    update_priorities = make_async_method(ReplayBuffer.update_priorities)
    __len__ = get_sync_length


class AsyncLatest(_AsyncStatefulResource[Latest]):
    version: int
    close = make_async_method(Latest.close)
    fail = make_async_method(Latest.fail)
    get = make_async_method(Latest.get)
    publish = make_async_method(Latest.publish)
    statistics = make_async_method(Latest.statistics)


class AsyncSampleStore(_AsyncStatefulResource[SampleStore]):
    capacity: int | None
    dtypes: list[DType]
    version: int
    admit_samples = make_async_method(SampleStore.admit_samples)
    close = make_async_method(SampleStore.close)
    discard_group = make_async_method(SampleStore.discard_group)
    fail = make_async_method(SampleStore.fail)
    put_samples = make_async_method(SampleStore.put_samples)
    ready_size = make_async_method(SampleStore.ready_size)
    set_version = make_async_method(SampleStore.set_version)
    size = make_async_method(SampleStore.size)
    statistics = make_async_method(SampleStore.statistics)
    take_samples = make_async_method(SampleStore.take_samples)
    update_samples = make_async_method(SampleStore.update_samples)
