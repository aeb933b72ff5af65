"""`FeedCheckpointer`: saves and loads the state of a queue together with its feeds.

The feeds pause their reads, and the queue accepts the items in progress, beyond its limits if
necessary. Every item is then in its source, in the queue, or with the consumer.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from tfqueues._kernels.waiting.sleeper import get_thread_sleeper
from tfqueues._specs.state_dict import State, make_state, read_state_contents
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.resources.queues._base import get_declaration
from tfqueues.resources.queues._kernels.packing import make_state_loader, save_queue
from tfqueues.resources.queues._kernels.store import QueueStore

FED_QUEUE_KIND = "fed queue"
STREAM_KIND = "stream"
_DRAIN_POLL_INTERVAL_SECONDS = 0.0002
# Reentrant, because the finalizer of a feed may create a checkpointer while this lock is held.
_registry_creation_lock = threading.RLock()


class CheckpointedFeed(Protocol):
    """What the checkpointer requires of a feed."""

    closes_queue: bool
    cursor: Any

    def check_resumable(self, is_loading: bool) -> None:
        """Raise `FailedPreconditionError` if the state cannot be saved, or loaded."""

    def pause(self) -> None:
        """Start no further read of the source until `resume`."""

    def resume(self) -> None: ...

    def is_drained(self) -> bool:
        """Return whether every item that the paused feed has read is in the queue."""

    def get_source_state(self) -> State:
        """Return the state of `cursor`. The feed must be drained."""

    def reset_workers(self) -> None:
        """End the workers of the drained feed, and prepare new ones at `cursor`'s position."""

    def start_workers(self) -> None: ...


@dataclass
class _FeedRegistry:
    """The part of a checkpointer that is stored with the queue.

    Attributes:
        lock: Held while a state is saved or loaded.
        preloaded: If a feed started from the state of a downstream stream, the queue's part of that
            state and the dequeue count at that time. The stream will load the same part again.
    """

    feeds: list[CheckpointedFeed] = field(default_factory=list)
    lock: Any = field(default_factory=threading.RLock)
    preloaded: tuple[object, int] | None = None


class FeedCheckpointer:
    """All checkpointers of one queue share the list `feeds`, to which each feed adds itself."""

    def __init__(self, store: QueueStore) -> None:
        self._store = store
        with _registry_creation_lock:
            store.feed_registry = store.feed_registry or _FeedRegistry()
        self._registry: _FeedRegistry = store.feed_registry
        self.feeds = self._registry.feeds

    def state_dict(self) -> State:
        with self._drain_feeds(is_loading=False) as feeds:
            self._check_not_cancelled()
            source_states = [feed.get_source_state() for feed in feeds]
            contents = {"queue": save_queue(self._store), "sources": source_states}
        return make_state(FED_QUEUE_KIND, get_declaration(self._store), contents)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        store = self._store
        preloaded, self._registry.preloaded = self._registry.preloaded, None
        if preloaded and preloaded[0] is state and preloaded[1] == store.get_counts()["dequeued"]:
            return
        with self._drain_feeds(is_loading=True) as feeds, ExitStack() as restart:
            self._check_not_cancelled()
            reopens_queue = any(feed.closes_queue for feed in feeds)
            if feeds and store.closed and not reopens_queue:
                raise FailedPreconditionError(
                    f"{store.display_name}: cannot load state: the queue is closed, and not by a "
                    "feed."
                )
            with (
                ExitStack() as rollback,
                self._read_state(state, len(feeds)) as (load_queue, source_states),
            ):
                for feed, source_state in zip(feeds, source_states, strict=True):
                    previous_state = None if feed is feeds[-1] else feed.get_source_state()
                    feed.cursor.load_state_dict(source_state)
                    rollback.callback(feed.cursor.load_state_dict, previous_state)
                    feed.reset_workers()
                    restart.callback(feed.start_workers)
                rollback.pop_all()
            load_queue(reopens_queue)

    def load_initial_state(self, state: Mapping[str, Any], cursor: Any) -> None:
        """Load `state` into the queue, and into the `cursor` of its only feed before that starts.

        `state` may also be the state of a stream that reads from the queue.
        """
        display_name = self._store.display_name
        if self.feeds:
            raise FailedPreconditionError(
                f"{display_name} has a feed already. Start all feeds without state=, and then "
                "call load_state_dict."
            )
        queue_state = state
        if isinstance(state, Mapping) and state.get("kind") == STREAM_KIND:
            with read_state_contents(state, STREAM_KIND, {}, display_name) as contents:
                queue_state = contents["source"].get("state")
        with self._read_state(queue_state, 1) as (load_queue, source_states):
            cursor.load_state_dict(source_states[0])
        load_queue(False)
        if queue_state is not state:
            self._registry.preloaded = queue_state, self._store.get_counts()["dequeued"]

    @contextmanager
    def admit_started_items(self, paused_feed: CheckpointedFeed) -> Iterator[None]:
        """Suspend the queue's limits for the block, and pause the feeds besides `paused_feed`."""
        with ExitStack() as stack:
            # Otherwise a checkpoint does the same. An event loop must not wait for it.
            if self._registry.lock.acquire(blocking=False):
                stack.callback(self._registry.lock.release)
                for feed in self.feeds[:]:
                    if feed is not paused_feed:
                        feed.pause()
                        stack.callback(feed.resume)
                self._store.set_limits_suspended(True)
                stack.callback(self._store.set_limits_suspended, False)
            yield

    @contextmanager
    def _read_state(
        self, state: Mapping[str, Any], feed_count: int
    ) -> Iterator[tuple[Any, list[State]]]:
        """Validate `state`. Yield a function that loads the queue, and the sources' states."""
        store = self._store
        declaration = get_declaration(store)
        with read_state_contents(
            state, FED_QUEUE_KIND, declaration, store.display_name
        ) as contents:
            if (saved_feed_count := len(contents["sources"])) != feed_count:
                raise InvalidArgumentError(
                    f"{store.display_name}: the state has {saved_feed_count} feeds, but the queue "
                    f"has {feed_count}. Start all feeds, and then call load_state_dict."
                )
            yield make_state_loader(store, contents["queue"]), contents["sources"]

    def _check_not_cancelled(self) -> None:
        store = self._store
        if store.cancelled or store.failure is not None:
            raise FailedPreconditionError(
                f"{store.display_name} has failed or was closed early, so its feeds have no state."
            ) from store.failure

    @contextmanager
    def _drain_feeds(self, is_loading: bool) -> Iterator[list[CheckpointedFeed]]:
        """Pause the feeds for the block, which starts when their items are all in the queue."""
        self._store.check_owner_process()
        with self._registry.lock, ExitStack() as stack:
            feeds = self.feeds[:]
            for feed in feeds:
                feed.check_resumable(is_loading)
            for feed in feeds:
                stack.callback(feed.resume)
                feed.pause()
            try:
                self._store.set_limits_suspended(True)
                while not all(feed.is_drained() for feed in feeds):
                    get_thread_sleeper().raise_if_stopped()
                    time.sleep(_DRAIN_POLL_INTERVAL_SECONDS)
            finally:
                self._store.set_limits_suspended(False)
            for feed in feeds:
                feed.check_resumable(is_loading)
            yield feeds
