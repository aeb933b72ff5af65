"""`Session`, which runs a step on batches on a device, and its statistics."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.statistics import Histogram, Statistics, mark_cumulative, register_observable
from tfqueues._specs.tree import copy_arrays, map_leaves
from tfqueues._utils.arguments import as_count
from tfqueues._utils.context_managers import ExitMixin
from tfqueues._utils.forks import ForkGuard
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.sessions._aliasing import copy_aliased_leaves, list_leaves
from tfqueues.sessions._device import Device
from tfqueues.sessions._engines import load_engine
from tfqueues.sessions._engines._base import Engine, Step
from tfqueues.sessions._engines._detection import detect_step_engine, unwrap_model
from tfqueues.sessions._options import ModelOptions
from tfqueues.sessions._placement import Placement, as_list, is_list_argument
from tfqueues.sessions._stream import Stream

# A result of one of these types is on the host, and shares no memory with an input.
_SCALAR_TYPES = frozenset(
    [type(None), bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64]
)


class SessionDependent(Protocol):
    """An object that its session cancels on `close`, such as a stream."""

    def _cancel(self) -> None: ...


@dataclass(frozen=True)
class SessionStatistics(Statistics):
    """A snapshot of a session's counters, which cover its `run` calls and its streams."""

    runs: int = field(metadata=mark_cumulative("throughput"))
    """The number of batches on which the step has run."""
    step_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative("busy"))
    """The seconds spent in the step and in copying its results to the host."""
    input_seconds: float = field(
        compare=False, kw_only=True, metadata=mark_cumulative("input_wait")
    )
    """The seconds that streams waited for their next batch."""
    step_latency: Histogram = field(
        compare=False, kw_only=True, metadata=mark_cumulative("latency")
    )
    """The duration of each run, in seconds."""
    input_latency: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """The duration of each wait for a batch, in seconds."""


class Session(ExitMixin):
    """Runs `step` on batches, on a device.

    A list or tuple batch becomes the step's positional arguments, a dict becomes its keyword
    arguments, and any other batch is its only argument. The step runs on the caller's thread. As a
    context manager, a session closes on exit.

    Args:
        step: A callable, a TensorFlow graph or session, an ONNX `InferenceSession`, or the path of
            a saved model. Except with JAX, it may be a list with one step for each device.
        device: A device name such as `"cuda:1"`, a `Device`, an engine's device object, or a list
            of these. With a list, JAX shards each batch, and the other engines split its rows and
            return a list of results. None selects the model's device, or else the engine's default.
        engine: `"numpy"`, `"torch"`, `"jax"`, `"tensorflow"` or `"onnxruntime"`. None selects the
            engine that `step` refers to, or else that of the device object, or else NumPy.
        prefetch: The maximum number of batches that a stream's thread stages in advance. With 0,
            streams start no thread.
        keep_on_device: Whether results remain the engine's tensors instead of becoming NumPy
            arrays.
        feeds: For a graph or a saved model, the input or list of inputs that receive a batch's
            positional values, or a dict that maps a batch's keys to inputs.
        fetches: For a graph or an ONNX model, the output or nested structure of outputs to return.
        signature: For a SavedModel, the signature to call. None selects `"serving_default"`.

    Raises:
        InvalidArgumentError: An argument is invalid or does not apply to `step`, the engine is
            ambiguous, or the model is on a device other than `device`.
        NotFoundError: The engine, the device or the model's file does not exist.
        DataLossError: The model's file is empty or corrupt.
        UnavailableError: ONNX Runtime could not load the model on the GPU.
        TypeError: `step` or `device` has an unsupported type.
    """

    def __init__(
        self,
        step: Any,
        device: Any = None,
        engine: str | None = None,
        prefetch: int = 2,
        *,
        keep_on_device: bool = False,
        feeds: Any = None,
        fetches: Any = None,
        signature: str | None = None,
    ) -> None:
        self._prefetch = as_count(prefetch, "prefetch")
        self._keep_on_device = bool(keep_on_device)
        steps, requested_devices = as_list(step, "step") or [step], as_list(device, "device")
        engine_name = detect_step_engine(steps, requested_devices) if engine is None else engine
        adapter = load_engine(engine_name).select_variant(steps[0])
        devices = list(map(adapter.find_device, requested_devices)) or [
            _choose_device(adapter, device_step) for device_step in steps
        ]
        is_step_list = is_list_argument(step)
        self._placement = Placement(adapter, devices, is_list_argument(device) or is_step_list)
        if not is_step_list:
            steps *= 1 if adapter.supports_sharding else len(devices)
        elif adapter.supports_sharding:
            raise InvalidArgumentError(
                f"step must not be a list: the {engine_name} engine runs one step on all devices."
            )
        elif len(steps) != len(devices):
            raise InvalidArgumentError(
                f"Expected one step per device, got {len(steps)} steps for {len(devices)} devices."
            )
        self._steps = _load_steps(adapter, steps, devices, ModelOptions(feeds, fetches, signature))
        self._dependents: weakref.WeakSet[SessionDependent] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._display_name = f"Session {getattr(steps[0], '__name__', type(steps[0]).__name__)!r}"
        self._step_meter = Meter("step", self._display_name)
        self._input_meter = Meter("wait for data", self._display_name)
        self._created_at = get_time()
        self._fork_guard = ForkGuard(self._display_name)
        register_observable(self)

    @property
    def engine(self) -> str:
        """The name of the engine that runs the step."""
        return self._placement.engine.name

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices on which the step runs."""
        return tuple(self._placement.devices)

    def run(self, batch: Any, *, keep_on_device: bool | None = None) -> Any:
        """Run the step on one batch. The step's exceptions propagate unchanged.

        Args:
            batch: An array or a nested structure of arrays.
            keep_on_device: Overrides the session's `keep_on_device`, unless None.

        Returns:
            The step's result, which shares no memory with `batch`.

        Raises:
            FailedPreconditionError: The session is closed, or was inherited through `fork`.
            InvalidArgumentError: `batch` does not match the model's inputs, or cannot be split
                over the devices.
        """
        if keep_on_device is None:
            keep_on_device = self._keep_on_device
        steps, placement = self._get_open_steps(), self._placement
        staged_batch = placement.stage_batch(batch, placement.step_copy_policy)
        may_alias = placement.engine.has_mutable_inputs
        return self._run_steps(steps, keep_on_device, may_alias, staged_batch)

    def stream(self, batches: Iterable[Any], *, state: Mapping[str, Any] | None = None) -> Stream:
        """Run the step on each batch, and stage the next batches while the step runs.

        Args:
            batches: An iterable of batches, such as `queue.batches(n)`, a Loader or a generator.
            state: A result of `Stream.state_dict`, from which the stream resumes.

        Returns:
            A `Stream` that yields the step's results in order.

        Raises:
            FailedPreconditionError: The session is closed or was inherited through `fork`, or
                `state` was passed and `batches` cannot be resumed.
            InvalidArgumentError: `state` does not match `batches` or the session's devices.
            TypeError: `batches` is not iterable.
        """
        placement = self._placement
        # The caller has no reference to the batches of a queue's reader.
        may_alias = placement.engine.has_mutable_inputs and not isinstance(batches, QueueReader)
        run_step = partial(self._run_steps, self._get_open_steps(), self._keep_on_device, may_alias)
        stream = placement.stream(batches, self._prefetch, run_step, self._input_meter, state)
        self._add_dependent(stream)
        return stream

    def partial_run_setup(self, fetches: Any, feeds: Any = None) -> Any:
        """Start a run of a TensorFlow graph that `partial_run` feeds and fetches incrementally.

        Args:
            fetches: All the graph elements that the run will fetch.
            feeds: All the graph elements that the run will feed.

        Returns:
            The handle to pass to `partial_run`.

        Raises:
            FailedPreconditionError: The session is closed, or was inherited through `fork`.
            InvalidArgumentError: The step is not a graph, or the session has several devices.
        """
        return self._get_graph_session().partial_run_setup(fetches, feeds)

    def partial_run(self, handle: Any, fetches: Any, feed_dict: Any = None) -> Any:
        """Continue a partial run, reusing the values that its earlier calls computed.

        Args:
            handle: The result of `partial_run_setup`.
            fetches: A graph element, or a nested structure of them.
            feed_dict: A dict that maps graph elements to values, which are copied.

        Returns:
            The values of `fetches`, in the same structure.

        Raises:
            FailedPreconditionError: The session is closed, or was inherited through `fork`.
            InvalidArgumentError: The step is not a graph, or the session has several devices.
        """
        return self._get_graph_session().partial_run(handle, fetches, copy_arrays(feed_dict))

    def statistics(self) -> SessionStatistics:
        """Return a snapshot of the session's counters.

        With `keep_on_device`, device work that continues after the step returns is not timed.

        Returns:
            The totals since the session was created.

        Raises:
            FailedPreconditionError: The session was inherited through `fork`.
        """
        self._fork_guard.check_process()
        return SessionStatistics(
            self._step_meter.count,
            seconds=get_time() - self._created_at,
            step_seconds=self._step_meter.get_total_seconds(),
            input_seconds=self._input_meter.get_total_seconds(),
            step_latency=self._step_meter.get_histogram(),
            input_latency=self._input_meter.get_histogram(),
        )

    def close(self) -> None:
        """Cancel the session's streams, and release the models that the session loaded itself.

        Calling this method again has no effect.

        Raises:
            FailedPreconditionError: The session was inherited through `fork`.
        """
        self._fork_guard.check_process()
        with self._lock:
            steps, self._steps = self._steps, []
            dependents = list(self._dependents)
        for dependent in dependents:
            dependent._cancel()
        for step in steps:
            step.close()

    def __enter__(self) -> Self:
        self._get_open_steps()
        return self

    def _exit(self, error: BaseException | None) -> None:
        self.close()

    def __repr__(self) -> str:
        status = "" if self._steps else ", closed"
        return f"<Session: {self.engine} on {', '.join(map(str, self.devices))}{status}>"

    def _get_open_steps(self) -> list[Step]:
        """Return the loaded steps. Raise `FailedPreconditionError` if the session is closed."""
        self._fork_guard.check_process()
        if not (steps := self._steps):
            raise FailedPreconditionError("The session is closed.")
        return steps

    def _add_dependent(self, dependent: SessionDependent) -> None:
        """Cancel `dependent` when the session closes, or now if the session is closed."""
        with self._lock:
            if self._steps:
                self._dependents.add(dependent)
                return
        dependent._cancel()

    def _get_graph_session(self) -> Any:
        steps = self._get_open_steps()
        if len(steps) > 1:
            raise InvalidArgumentError(f"A partial run needs one device, got {len(steps)}.")
        return steps[0].get_graph_session()

    def _run_steps(
        self,
        steps: list[Step],
        keep_on_device: bool,
        may_alias: bool,
        staged_batch: Any,
        convert_leaf: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Run `steps`. With `may_alias`, copy the results that share memory with the batch.

        `convert_leaf` replaces the copy of each leaf of the result to the host.
        """
        input_leaves = list_leaves(staged_batch) if may_alias else None
        start_time = self._step_meter.begin()
        result: Any
        try:
            if self._placement.splits_batches:
                # Every step starts before a result is fetched, so that the devices run in parallel.
                result = [
                    _call_step(step, shard, keep_on_device)
                    for step, shard in zip(steps, staged_batch, strict=False)
                ]
            else:
                result = _call_step(steps[0], staged_batch, keep_on_device)
            if type(result) in _SCALAR_TYPES:
                return result
            if not (keep_on_device or type(result) is np.ndarray):
                result = map_leaves(convert_leaf or self._to_host, result)
            return result if input_leaves is None else copy_aliased_leaves(result, input_leaves)
        finally:
            self._step_meter.end(start_time)

    def _to_host(self, leaf: Any) -> Any:
        if type(leaf) is np.ndarray:
            return leaf
        engine = self._placement.engine
        return engine.to_host(leaf) if engine.is_tensor(leaf) else leaf


def _call_step(step: Step, batch: Any, keep_on_device: bool) -> Any:
    if isinstance(batch, dict):
        return step.call((), batch, keep_on_device)
    return step.call(batch if isinstance(batch, (list, tuple)) else (batch,), {}, keep_on_device)


def _choose_device(engine: Engine, step: Any) -> Device:
    """Return the device of the step's model, preferring an accelerator, or else the default."""
    devices = engine.get_model_devices(unwrap_model(step)) or [engine.get_default_device()]
    return engine.find_device(max(devices, key=lambda device: device.kind != "cpu"))


def _load_steps(
    engine: Engine, steps: Sequence[Any], devices: Sequence[Device], options: ModelOptions
) -> list[Step]:
    """Load each step on its device. After an error, close the steps that were loaded."""
    loaded_steps: list[Step] = []
    with ExitStack() as cleanup:
        for step, device in zip(steps, devices, strict=False):
            model_devices = engine.get_model_devices(unwrap_model(step))
            if model_devices and device not in model_devices:
                raise InvalidArgumentError(
                    f"The step's model is on {', '.join(sorted(set(map(str, model_devices))))}, "
                    f"not on {device}. Move the model first. "
                    "For several devices, pass a list with one step on each device."
                )
            loaded_steps.append(engine.load_step(step, device, options))
            cleanup.callback(loaded_steps[-1].close)
        cleanup.pop_all()
    return loaded_steps
