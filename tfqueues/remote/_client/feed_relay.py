"""The relay of a feed into a queue handle, which sends the elements through a writer."""

from contextlib import suppress

from tfqueues.errors import ProducerError
from tfqueues.runners._leases import LeaseRegistry
from tfqueues.runners._relay import FeedRelay


class WriterRelay(FeedRelay):
    def _forward_elements(self, registry: LeaseRegistry | None) -> None:
        has_single_component = self.queue._spec.structure.container is None
        with self._destination.writer() as writer, suppress(ProducerError):
            for element in self.queue:
                values = (element,) if has_single_component else element
                if registry is not None and registry.is_used:
                    writer.flush()
                    self._destination.enqueue(values)
                    self.forwarded_count += 1
                    self._forward_stored_batches()
                else:
                    writer.enqueue(values)
                    self.forwarded_count += 1

    def _forward_stored_batches(self) -> None:
        """Unlike a writer, an interrupted `enqueue_many` reports exactly how much it has stored."""
        spec = self.queue._spec
        while spec.fixed_bytes is not None and (count := len(self.queue)):
            batch = self.queue.dequeue_many(count)
            try:
                self._destination.enqueue_many(
                    (batch,) if spec.structure.container is None else batch
                )
            except BaseException as error:
                count = getattr(error, "enqueued", 0)
                raise
            finally:
                self.forwarded_count += count
