"""Cancellable waits for the futures of Ray calls."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from tfqueues._kernels.waiting.sleeper import SIGNAL_CHECK_SECONDS, get_thread_sleeper, get_time
from tfqueues.errors import UnavailableError
from tfqueues.remote._ray._cluster import get_connected_ray


def make_actor_lost_error(cause: object) -> UnavailableError:
    return UnavailableError(f"The Ray actor that owns the resource can't be reached: {cause}")


def start_remote_call(function: Any, *args: Any) -> Any:
    """Return `function.remote(*args)`, which after `ray.shutdown()` would start a new cluster."""
    get_connected_ray()
    return function.remote(*args)


def wait_for_any(futures: Sequence[Future[Any]], timeout: float) -> None:
    """Return when one of `futures` is done, after `timeout` seconds, or when Ray shuts down.

    Raises `CancelledError` on a worker thread that has been stopped.
    """
    ray, deadline, sleeper = get_connected_ray(), get_time() + timeout, get_thread_sleeper()
    done_event = threading.Event()
    for future in futures:
        future.add_done_callback(lambda _: done_event.set())
    sleeper.raise_if_stopped()
    while (remaining_seconds := deadline - get_time()) > 0 and ray.is_initialized():
        is_done = done_event.wait(min(remaining_seconds, SIGNAL_CHECK_SECONDS))
        sleeper.raise_if_stopped()
        if is_done:
            return


def call_actor(method: Any, *args: Any) -> Any:
    """Return the result of `method`. Raise `UnavailableError` if it fails or Ray shuts down."""
    future = start_remote_call(method, *args).future()
    wait_for_any([future], math.inf)
    if not future.done():
        raise make_actor_lost_error("this process has disconnected.")
    if error := future.exception():
        raise make_actor_lost_error(error) from error
    return future.result()
