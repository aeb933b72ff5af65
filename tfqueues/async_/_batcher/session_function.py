"""A `Session` as the function of a `Batcher`."""

import threading
from typing import Any

from tfqueues._specs.tree import map_leaves
from tfqueues.errors import InvalidArgumentError
from tfqueues.sessions import Session


class SessionFunction:
    """Runs at most `concurrency` steps at a time, while another thread copies batches and results.

    Attributes:
        extra_thread_count: 1 if the Session is on an accelerator, and otherwise 0.
    """

    def __init__(self, session: Session, concurrency: int) -> None:
        if session._placement.splits_batches:
            raise InvalidArgumentError(
                "fn must be a Session that returns one result per batch, "
                "but this Session splits each batch across devices."
            )
        self._session, self._engine = session, session._placement.engine
        self._step_slots = threading.Semaphore(concurrency)
        self.extra_thread_count = int(any(device.kind != "cpu" for device in session.devices))

    def __call__(self, batch: Any) -> Any:
        session, placement = self._session, self._session._placement
        steps = session._get_open_steps()
        staged_batch = placement.stage_batch(batch, placement.step_copy_policy)
        # The next step may reuse the output buffers, so they are copied before it starts.
        take_snapshot = self._take_snapshot if self.extra_thread_count else None
        with self._step_slots:
            result = session._run_steps(steps, False, False, staged_batch, take_snapshot)
        if take_snapshot is not None:
            result = map_leaves(self._fetch_snapshot, result)
        # A step's list holds its outputs, whereas `OutputSplitter` treats a list as rows.
        return tuple(result) if isinstance(result, list) else result

    def _take_snapshot(self, leaf: Any) -> Any:
        return self._engine.take_snapshot(leaf) if self._engine.is_tensor(leaf) else leaf

    def _fetch_snapshot(self, leaf: Any) -> Any:
        return self._engine.fetch_snapshot(leaf) if self._engine.is_tensor(leaf) else leaf
