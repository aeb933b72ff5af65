"""The statistics snapshot of a `Batcher`."""

from dataclasses import dataclass, field

from tfqueues._specs.statistics import Histogram, ResourceStatistics, mark_cumulative, mark_gauge


@dataclass(frozen=True)
class BatcherStatistics(ResourceStatistics):
    """Snapshot of a `Batcher`'s counters. Each item of a `map` counts as one request."""

    waiting: int = field(metadata=mark_gauge("size"))
    """Number of requests in the backlog."""
    blocked: int
    """Number of callers that are waiting for free capacity in the backlog."""
    requests: int = field(metadata=mark_cumulative())
    """Total number of requests that the backlog accepted."""
    batches: int = field(metadata=mark_cumulative())
    """Total number of batches that were started."""
    batched: int = field(metadata=mark_cumulative("throughput"))
    """Total number of requests in those batches. `batched / batches` is the mean batch size."""
    asked: int = field(metadata=mark_cumulative())
    """Total capacity of those batches, in requests."""
    rejected: int = field(metadata=mark_cumulative())
    """Total number of requests that were rejected, for a full backlog or by `latency_target`."""
    withdrawn: int = field(metadata=mark_cumulative())
    """Total number of requests that were cancelled or timed out before their batch started."""
    completed: int = field(metadata=mark_cumulative())
    """Total number of requests that received a result."""
    failed: int = field(metadata=mark_cumulative())
    """Total number of requests that were invalid, or received an exception instead of a result."""
    timed_out: int = field(metadata=mark_cumulative())
    """Total number of requests whose timeout expired."""
    cancelled: int = field(metadata=mark_cumulative())
    """Total number of requests that their caller or a shutdown cancelled."""
    limited_batches: int = field(metadata=mark_cumulative())
    """Total number of batches that `max_tokens` or `latency_target` ended while requests waited."""
    retried_batches: int = field(metadata=mark_cumulative())
    """Total number of batches that were computed again in parts, usually because `fn` raised."""
    processing_workers: int
    """Number of threads that call `preprocess`, and of those that call `postprocess`."""
    workers: int = field(metadata=mark_gauge("workers"))
    """Number of threads or tasks that call `fn`."""
    fn_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative("busy"))
    """Total seconds spent in `fn`, summed over the workers."""
    fill_wait_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """Total seconds that idle workers waited for `max_wait` to expire on a partial batch."""
    preprocess_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """Total seconds spent in `preprocess`, summed over its threads."""
    postprocess_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """Total seconds spent in `postprocess`, summed over its threads."""
    batch_sizes: Histogram = field(
        compare=False, kw_only=True, metadata=mark_cumulative(unit="elements")
    )
    """Distribution of the number of requests in a batch."""
    latency: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """Distribution of the seconds that a request waited for its batch to start."""
    response_latency: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """Distribution of the seconds from submission to result, in buckets that are 9% wide."""
    fn_latency: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative("latency"))
    """Distribution of the seconds that one call of `fn` took."""

    @property
    def batch_fill(self) -> float:
        """The fraction of the batches' capacity that was used, from 0 to 1."""
        return self.batched / self.asked if self.asked else 1.0
