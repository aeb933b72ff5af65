"""Statistics snapshots of the live pipeline components of this process."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfqueues._specs.statistics import list_observables
from tfqueues.data import Dataset, DatasetIterator, Loader
from tfqueues.remote._client.handle import BatcherHandle
from tfqueues.remote._server.registry import is_local_token
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.runners._executor import FeedExecutor
from tfqueues.sessions import Session, Stream

# A shared Batcher whose owner process takes longer to reply is omitted.
_OWNER_TIMEOUT_SECONDS = 2.0


@dataclass(frozen=True)
class Reading:
    """A statistics snapshot of one resource, feed, dataset stage, Session or Batcher."""

    key: str
    """An identifier that is unique to the component, and equal in all of its snapshots."""
    title: str
    """The component's name in reports, such as `"Queue 'images'"`."""
    statistics: Any
    """The result of the component's `statistics()`."""
    relays: bool = False
    """Whether the source is another component, to which the time spent reading is attributed."""
    is_last: bool = False
    """Whether the component is a loader, or the last stage of its dataset."""
    has_ended: bool = False
    """Whether the component is a feed with no running worker."""


def collect_readings() -> list[Reading]:
    """Return the snapshots in order of creation, which is usually the order of the data flow."""
    readings: list[Reading] = []
    seen_store_ids, handles_by_token = set(), dict[str, BatcherHandle[Any]]()
    for serial_number, observable in list_observables():
        # Resources with the same `shared_name` have one store, which is reported once.
        store = getattr(observable, "_store", observable)
        if isinstance(observable, BatcherHandle):
            handles_by_token[observable._token] = observable
        elif id(store) not in seen_store_ids:
            seen_store_ids.add(id(store))
            readings += _iter_readings(str(serial_number), observable)
    for token, handle in handles_by_token.items():
        if not is_local_token(token) and (
            statistics := handle._poll_statistics(_OWNER_TIMEOUT_SECONDS)
        ):
            # The token grants access to the Batcher, so only a digest of it is exported.
            key = f"shared.{zlib.crc32(token.encode()):x}"
            readings.append(Reading(key, handle._metadata.display_name, statistics))
    return readings


def _iter_readings(key: str, observable: Any) -> Iterator[Reading]:
    if isinstance(observable, DatasetIterator):
        stages = observable.statistics()
        for number, stage in enumerate(stages, 1):
            yield Reading(
                f"{key}.{number}",
                f"Stage {stage.name!r}",
                stage,
                relays=stage.kind == "from_queue",
                is_last=number == len(stages),
            )
    elif isinstance(observable, FeedExecutor):
        cursor = observable.cursor
        has_observed_source = cursor is not None and (
            isinstance(cursor.source, Dataset | DatasetIterator | Loader | Stream)
            or isinstance(cursor.iterator, QueueReader)
        )
        yield Reading(
            key,
            observable.display_name,
            observable.statistics(),
            relays=has_observed_source,
            has_ended=not observable.sequencer.running_count,
        )
    elif hasattr(observable, "meters"):  # The timings of a Loader or a DataLoader.
        statistics, has_ended = observable.statistics(), observable.has_ended
        yield Reading(
            key,
            observable.display_name,
            statistics,
            observable.relays,
            is_last=True,
            has_ended=has_ended,
        )
    elif isinstance(observable, Session):
        yield Reading(key, observable._display_name, observable.statistics())
    else:
        yield Reading(key, observable._store.display_name, observable.statistics())
