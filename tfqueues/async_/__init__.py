"""The async interface of every resource, for asyncio, uvloop and trio."""

from tfqueues.async_._batcher.batcher import Batcher
from tfqueues.async_._batcher.output_splitting import END_OF_STREAM
from tfqueues.async_._batcher.statistics import BatcherStatistics
from tfqueues.async_._batcher.streams import ResponseStream
from tfqueues.async_._feed import AsyncFeed, feed
from tfqueues.async_._proxy import AsyncResource
from tfqueues.async_._queue import AsyncQueue
from tfqueues.async_._session import AsyncSession
from tfqueues.async_._wrap import wrap

__all__ = [
    "END_OF_STREAM",
    "AsyncFeed",
    "AsyncQueue",
    "AsyncResource",
    "AsyncSession",
    "Batcher",
    "BatcherStatistics",
    "ResponseStream",
    "feed",
    "wrap",
]
