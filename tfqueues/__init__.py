"""Queues, barriers, staging areas and datasets that move tensors from producers to consumers."""

from typing import TYPE_CHECKING

from tfqueues._exports import make_lazy_exports

if TYPE_CHECKING:
    from tfqueues import array_ops as array_ops
    from tfqueues import async_ as async_
    from tfqueues import data as data
    from tfqueues import errors as errors
    from tfqueues import observe as observe
    from tfqueues import records as records
    from tfqueues import remote as remote
    from tfqueues._specs.statistics import Histogram as Histogram
    from tfqueues.array_ops import dynamic_partition as dynamic_partition
    from tfqueues.array_ops import dynamic_stitch as dynamic_stitch
    from tfqueues.array_ops import parallel_dynamic_stitch as parallel_dynamic_stitch
    from tfqueues.checkpoints import load as load
    from tfqueues.checkpoints import save as save
    from tfqueues.data import Loader as Loader
    from tfqueues.remote import connect as connect
    from tfqueues.remote import share as share
    from tfqueues.resources import AccumulatorStatistics as AccumulatorStatistics
    from tfqueues.resources import Admission as Admission
    from tfqueues.resources import Barrier as Barrier
    from tfqueues.resources import ConditionalAccumulator as ConditionalAccumulator
    from tfqueues.resources import ExpiredEntry as ExpiredEntry
    from tfqueues.resources import FIFOQueue as FIFOQueue
    from tfqueues.resources import IncompleteEntry as IncompleteEntry
    from tfqueues.resources import IndexedSlices as IndexedSlices
    from tfqueues.resources import Latest as Latest
    from tfqueues.resources import LatestStatistics as LatestStatistics
    from tfqueues.resources import NStepSample as NStepSample
    from tfqueues.resources import PackedRows as PackedRows
    from tfqueues.resources import PaddedRows as PaddedRows
    from tfqueues.resources import PaddingFIFOQueue as PaddingFIFOQueue
    from tfqueues.resources import PriorityQueue as PriorityQueue
    from tfqueues.resources import QueueBase as QueueBase
    from tfqueues.resources import QueueStatistics as QueueStatistics
    from tfqueues.resources import RandomShuffleQueue as RandomShuffleQueue
    from tfqueues.resources import ReplayBuffer as ReplayBuffer
    from tfqueues.resources import ReplaySample as ReplaySample
    from tfqueues.resources import ReplayStatistics as ReplayStatistics
    from tfqueues.resources import Reservation as Reservation
    from tfqueues.resources import SampleBatch as SampleBatch
    from tfqueues.resources import SampleStatistics as SampleStatistics
    from tfqueues.resources import SampleStore as SampleStore
    from tfqueues.resources import SequenceSample as SequenceSample
    from tfqueues.resources import Slot as Slot
    from tfqueues.resources import SparseConditionalAccumulator as SparseConditionalAccumulator
    from tfqueues.resources import Stack as Stack
    from tfqueues.resources import StackStatistics as StackStatistics
    from tfqueues.resources import StagingStatistics as StagingStatistics
    from tfqueues.resources import TensorArray as TensorArray
    from tfqueues.resources import TensorArrayStatistics as TensorArrayStatistics
    from tfqueues.resources import bucket_by_length as bucket_by_length
    from tfqueues.resources import container as container
    from tfqueues.resources import reset_container as reset_container
    from tfqueues.runners import Coordinator as Coordinator
    from tfqueues.runners import Feed as Feed
    from tfqueues.runners import FeedStatistics as FeedStatistics
    from tfqueues.runners import QueueRunner as QueueRunner
    from tfqueues.runners import add_queue_runner as add_queue_runner
    from tfqueues.runners import feed as feed
    from tfqueues.runners import start_queue_runners as start_queue_runners
    from tfqueues.sessions import Device as Device
    from tfqueues.sessions import MapStagingArea as MapStagingArea
    from tfqueues.sessions import Session as Session
    from tfqueues.sessions import SessionStatistics as SessionStatistics
    from tfqueues.sessions import StagingArea as StagingArea
    from tfqueues.sessions import list_devices as list_devices
    from tfqueues.sessions import prefetch_to_device as prefetch_to_device
else:
    __getattr__, __dir__, __all__ = make_lazy_exports(
        globals(),
        {
            "_specs.statistics": ["Histogram"],
            "array_ops": ["dynamic_partition", "dynamic_stitch", "parallel_dynamic_stitch"],
            "checkpoints": ["load", "save"],
            "data": ["Loader"],
            "remote": ["connect", "share"],
            "resources": [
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
            ],
            "runners": [
                "Coordinator",
                "Feed",
                "FeedStatistics",
                "QueueRunner",
                "add_queue_runner",
                "feed",
                "start_queue_runners",
            ],
            "sessions": [
                "Device",
                "MapStagingArea",
                "Session",
                "SessionStatistics",
                "StagingArea",
                "list_devices",
                "prefetch_to_device",
            ],
        },
        submodules=["array_ops", "async_", "data", "errors", "observe", "records", "remote"],
    )
