"""Producers that fill queues: `feed`, and TensorFlow's `QueueRunner` and `Coordinator`."""

from tfqueues.runners._coordinator import Coordinator
from tfqueues.runners._executor import FeedStatistics
from tfqueues.runners._feed import Feed, feed
from tfqueues.runners._queue_runner import QueueRunner, add_queue_runner, start_queue_runners

__all__ = [
    "Coordinator",
    "Feed",
    "FeedStatistics",
    "QueueRunner",
    "add_queue_runner",
    "feed",
    "start_queue_runners",
]
