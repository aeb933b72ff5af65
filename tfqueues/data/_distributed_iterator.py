"""`DistributedIterator`: an iteration over a dataset with `distribute`, and its elastic state."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from tfqueues._utils.arguments import as_count
from tfqueues.data._iterator import DatasetIterator, open_pipeline, report_corrupt_state
from tfqueues.data._pipeline.captured_values import check_captured_values, get_constant_values
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.ranks import get_shard_key
from tfqueues.data._pipeline.signature import check_pipeline_signature, get_pipeline_signature
from tfqueues.data._pipeline.stage import Stage, StageReader
from tfqueues.data._pipeline.state_codec import decode_state, encode_state
from tfqueues.data._transforms.distribute.consumer import Consumer
from tfqueues.data._transforms.distribute.stage import (
    Distribute,
    expand_pipeline,
    find_downstream_stages,
)
from tfqueues.data._transforms.select import Take
from tfqueues.errors import CancelledError, FailedPreconditionError, InvalidArgumentError

_STATE_FORMAT = "tfqueues.data.DistributedIterator/1"


class DistributedIterator(DatasetIterator):
    """The iterator of a distributed dataset. Its states are valid on any rank of any world size.

    A state is a position in the global order, with snapshots of the partitions that the rank has
    open. It contains nothing of the stages after `distribute`, so the batch size may change.
    """

    def _open_pipeline(self, context: Context) -> tuple[StageReader, Context]:
        reader, context, self._consumer = self._open_at(context, 0, [])
        self._taken_counts: list[int] = []
        return reader, context

    def _open_at(
        self, context: Context, position: int, taken_counts: list[int]
    ) -> tuple[StageReader, Context, Consumer | None]:
        pipeline, consumer, index_maps = expand_pipeline(self._pipeline, position, taken_counts)
        # The unseeded stages of inner datasets must be the same on every rank.
        context = replace(context, entropy=0).with_options(
            index_maps=index_maps, inner_salt=get_shard_key(self._pipeline)
        )
        reader = open_pipeline(pipeline, context)
        if consumer is not None:
            consumer.set_reader(reader)
        return reader, context, consumer

    def _attach_consumer(self, get_batch_count: Callable[[], int], batch_size: int) -> None:
        super()._attach_consumer(get_batch_count, batch_size)
        if (consumer := self._consumer) is not None:
            consumer.batch_size, consumer.get_batch_count = batch_size, get_batch_count
            consumer.may_modify_elements = True

    @property
    def _read_ahead_shard(self) -> list[int] | None:
        """The world size and the rank, if a feed or a stream has to save its read-ahead."""
        is_attached = self._get_received_batch_count is not None
        return None if is_attached else list(get_shard_key(self._pipeline))

    def _is_peek(self) -> bool:
        return not (self._consumer and self._consumer.start_position) and super()._is_peek()

    def _get_resumable_stage(self) -> tuple[Stage, Consumer]:
        self._fork_guard.check_process()
        stage = find_downstream_stages(self._pipeline)[1]
        if self._consumer is None or not isinstance(stage, Distribute):
            raise FailedPreconditionError(
                f"The pipeline cannot be resumed, because {stage.name!r} comes after distribute. "
                "Only map, batch, prefetch and take may follow it. Apply distribute later."
            )
        if self._signature is None:
            self._signature = get_pipeline_signature(stage)
        return stage, self._consumer

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the last step, which is the same step on every rank.

        Returns:
            Plain data, which `tfqueues.save` can write and `torch.load` reads by default.

        Raises:
            FailedPreconditionError: A stage after `distribute` makes the position unknown.
            CancelledError: The iterator was closed.
        """
        stage, consumer = self._get_resumable_stage()
        # The thread of a consumer that reads ahead may hold the lock while it waits for a rank.
        with self._lock if consumer.get_batch_count is None else nullcontext():
            context = self._context
            if context.cancellation_token.is_stopped:
                raise CancelledError("The dataset iterator was closed.")
            merge_state = consumer.get_cursor().get_state()
            output_counts = consumer.list_output_counts()
        pairs = zip(consumer.downstream_stages or (), output_counts, strict=False)
        taken_counts = [count for later_stage, count in pairs if isinstance(later_stage, Take)]
        for index, count in enumerate(self._taken_counts):
            taken_counts[index] += count
        seeds = [context.seeds[seed_state][0] for seed_state in stage.list_seed_states()]
        return {
            "format": _STATE_FORMAT,
            "pipeline": list(self._signature or ()),
            "captured_values": get_constant_values(stage),
            "epoch": context.key[0],
            "seeds": encode_state(seeds),
            "taken": taken_counts,
            **merge_state,
        }

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Continue from a state that any rank saved, on any world size.

        Args:
            state: A result of `state_dict`, or a list of those that several ranks took at the same
                step. A partition that no state contains is read again up to the position.

        Raises:
            InvalidArgumentError: A state is corrupt or belongs to another pipeline, or the states
                are from different steps. The iterator is then unchanged.
            FailedPreconditionError: A stage after `distribute` makes the position unknown.
        """
        stage, consumer = self._get_resumable_stage()
        states = list(state) if isinstance(state, list | tuple) and state else [state]
        with report_corrupt_state():
            first = self._check_states(stage, states)
            seeds = [self._context.seeds[seed_state][0] for seed_state in self._seed_states]
            saved_seeds = decode_state(first["seeds"])
            seeds[: len(saved_seeds)] = saved_seeds
            context = self._make_context(as_count(first["epoch"], "epoch"), 0, seeds)
            take_count = sum(isinstance(found, Take) for found in consumer.downstream_stages or ())
            taken_counts = list(first["taken"]) if len(first["taken"]) == take_count else []
            position = as_count(first["position"], "position")
            reader, context, new_consumer = self._open_at(context, position, taken_counts)
            assert new_consumer is not None
            new_consumer.get_cursor().load_states(states)
        self.close()
        with self._lock:
            self._consumer, self._taken_counts = new_consumer, taken_counts
            self._install_reader(reader, context)
            if consumer.get_batch_count is not None:
                self._attach_consumer(consumer.get_batch_count, consumer.batch_size)

    def _check_states(self, stage: Stage, states: list[Any]) -> Mapping[str, Any]:
        for state in states:
            if not isinstance(state, Mapping) or state.get("format") != _STATE_FORMAT:
                raise InvalidArgumentError(
                    f"The argument is not a state in the format {_STATE_FORMAT}, or a list of them."
                )
            check_pipeline_signature(state["pipeline"], self._signature or [])
        steps = sorted({(state["epoch"], state["position"]) for state in states})
        if len(steps) > 1:
            raise InvalidArgumentError(
                f"The states must be from the same step, but their (epoch, position) are {steps}."
            )
        first: Mapping[str, Any] = states[0]
        check_captured_values(first.get("captured_values", {}), stage)
        return first
