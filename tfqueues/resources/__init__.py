"""The resources that producers and consumers share: queues, barriers, accumulators and buffers."""

from tfqueues.resources._containers import container, reset_container
from tfqueues.resources.accumulators._accumulators import (
    AccumulatorStatistics,
    ConditionalAccumulator,
    SparseConditionalAccumulator,
)
from tfqueues.resources.accumulators._gradients import IndexedSlices
from tfqueues.resources.arrays._stack import Stack, StackStatistics
from tfqueues.resources.arrays._tensor_array import TensorArray, TensorArrayStatistics
from tfqueues.resources.batching._buckets import bucket_by_length
from tfqueues.resources.queues._base import QueueBase, QueueStatistics
from tfqueues.resources.queues._kernels.reservation import Reservation, Slot
from tfqueues.resources.queues._queues import (
    FIFOQueue,
    PaddingFIFOQueue,
    PriorityQueue,
    RandomShuffleQueue,
)
from tfqueues.resources.replay._kernels.sampling import NStepSample, ReplaySample, SequenceSample
from tfqueues.resources.replay._latest import Latest, LatestStatistics
from tfqueues.resources.replay._replay_buffer import ReplayBuffer, ReplayStatistics
from tfqueues.resources.samples._batch import Admission, SampleBatch
from tfqueues.resources.samples._layouts import PackedRows, PaddedRows
from tfqueues.resources.samples._sample_store import SampleStatistics, SampleStore
from tfqueues.resources.staging._barrier import Barrier
from tfqueues.resources.staging._base import ExpiredEntry, IncompleteEntry, StagingStatistics

__all__ = [
    "AccumulatorStatistics",
    "Admission",
    "Barrier",
    "ConditionalAccumulator",
    "ExpiredEntry",
    "FIFOQueue",
    "IncompleteEntry",
    "IndexedSlices",
    "Latest",
    "LatestStatistics",
    "NStepSample",
    "PackedRows",
    "PaddedRows",
    "PaddingFIFOQueue",
    "PriorityQueue",
    "QueueBase",
    "QueueStatistics",
    "RandomShuffleQueue",
    "ReplayBuffer",
    "ReplaySample",
    "ReplayStatistics",
    "Reservation",
    "SampleBatch",
    "SampleStatistics",
    "SampleStore",
    "SequenceSample",
    "Slot",
    "SparseConditionalAccumulator",
    "Stack",
    "StackStatistics",
    "StagingStatistics",
    "TensorArray",
    "TensorArrayStatistics",
    "bucket_by_length",
    "container",
    "reset_container",
]
