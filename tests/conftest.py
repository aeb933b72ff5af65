"""Shared fixtures: callers for each interface, the Ray cluster, and cleanup after a timeout."""

import gc
import importlib.util
import os
import signal
import sys
from contextlib import contextmanager, nullcontext, suppress

import psutil
import pytest
import pytest_timeout
from anyio.from_thread import start_blocking_portal
from support.callers import LOOPS, HandleCaller, LoopCaller, ThreadCaller
from support.partitions import WORKER_COUNT, get_worker_id

import tfqueues as tfq
from tfqueues._kernels.waiting.resource import swap_wakeup_timeout
from tfqueues.remote._client import call_runner

# The longest pause of a process on a loaded machine that the contract's tests tolerate.
MAX_PAUSE_SECONDS = 3.0
RAY_CALLERS = ["threads-ray", "asyncio-ray"]
RESOURCE_CLASS_NAMES = [name for name in tfq.__all__ if hasattr(getattr(tfq, name), "is_closed")]

# The oracle is TensorFlow's own kernels. oneDNN's replacements quantize differently.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
# By default, OpenBLAS's threads spin for 0.1 s in every subprocess that imports NumPy.
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
# OpenMP's threads spin too, on a core that another worker needs.
os.environ["OMP_WAIT_POLICY"] = "passive"


def kill_descendant_processes():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def dump_stacks_and_kill_descendants(terminal, dump_stacks=pytest_timeout.dump_stacks):
    try:
        dump_stacks(terminal)
    finally:
        kill_descendant_processes()


def pytest_addoption(parser):
    parser.addoption(
        "--partitioned", action="store_true", help="run each partition in its own worker"
    )
    parser.addoption(
        "--ray-tunnel",
        action="store_true",
        help="make the port of the `caller` fixture's actor unreachable, and run the TLS test",
    )


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    if config.getoption("partitioned") and not hasattr(config, "workerinput"):
        config.option.numprocesses, config.option.dist = WORKER_COUNT, "each"
        config.option.maxworkerrestart = "0"
    return (yield)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("partitioned") and collection_path.match("test_*.py"):
        worker_ids = {get_worker_id(collection_path, needs_ray) for needs_ray in (False, True)}
        return config.workerinput["workerid"] not in worker_ids or None
    return None


def pytest_configure():
    # After a timeout, pytest-timeout calls `dump_stacks` and then `os._exit`, which skips the
    # fixtures' teardown. It has no hook there, and Ray and worker processes would keep running.
    pytest_timeout.dump_stacks = dump_stacks_and_kill_descendants
    # A shell starts a background job with SIGINT ignored, and child processes inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_report_header():
    from tfqueues.resources.queues._kernels import queue

    return f"kernels: {queue.__file__}"


@pytest.fixture(autouse=True, scope="module")
def freeze_live_objects():
    """Exclude the frameworks' objects from garbage collections, which they slow to 0.5 s each."""
    gc.collect()
    gc.freeze()


@contextmanager
def open_local_caller(name):
    if name == "threads":
        yield ThreadCaller()
        return
    with start_blocking_portal(*LOOPS[name]) as portal:
        yield LoopCaller(portal)
        portal.call(portal.stop, True)


@pytest.fixture
def tolerate_pauses(monkeypatch):
    """Neither skip a waiter nor stop waiting for an owner whose process is briefly not running."""
    for name in (
        "_UNRESPONSIVE_SECONDS",
        "_CANCEL_UNRESPONSIVE_SECONDS",
        "_STORING_CANCEL_UNRESPONSIVE_SECONDS",
    ):
        monkeypatch.setattr(call_runner, name, MAX_PAUSE_SECONDS)
    default_seconds = swap_wakeup_timeout(MAX_PAUSE_SECONDS)
    yield
    swap_wakeup_timeout(default_seconds)


@pytest.fixture(params=["threads", *LOOPS, "threads-shared", "asyncio-shared", *RAY_CALLERS])
def caller(request, monkeypatch, tolerate_pauses):
    name, _, transport = request.param.partition("-")
    if transport == "ray":
        from support.ray_cluster import HostedResourceFactory

        endpoint = request.getfixturevalue("ray_host")._endpoint
        for class_name in RESOURCE_CLASS_NAMES:
            monkeypatch.setattr(
                tfq, class_name, HostedResourceFactory(getattr(tfq, class_name), endpoint)
            )
    with open_local_caller(name) as caller:
        yield HandleCaller(caller, tfq.share) if transport == "shared" else caller


@pytest.fixture
def skip_ray_callers(request):
    if request.node.callspec.params["caller"] in RAY_CALLERS:
        pytest.skip("Containers and a resource's repr belong to the process that owns it")


@pytest.fixture(scope="session")
def cluster():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    from support.ray_cluster import start_loopback_cluster

    with start_loopback_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def ray_host(cluster, pytestconfig):
    from support.ray_cluster import block_tcp_port, get_node_options

    def create_resource():
        swap_wakeup_timeout(MAX_PAUSE_SECONDS)
        return tfq.Latest()

    host = tfq.remote.on_ray(create_resource, ray_options=get_node_options("far"))
    with block_tcp_port(host) if pytestconfig.getoption("--ray-tunnel") else nullcontext():
        yield host


def pytest_collection_modifyitems(config, items):
    """Move Ray's tests to the end, because a process connected to Ray cannot fork safely."""

    def needs_ray(item):
        caller = getattr(getattr(item, "callspec", None), "params", {}).get("caller")
        return caller in RAY_CALLERS or "cluster" in item.fixturenames

    items.sort(key=needs_ray)
    if config.getoption("partitioned"):
        worker_id = config.workerinput["workerid"]
        items[:] = [
            item for item in items if get_worker_id(item.path, needs_ray(item)) == worker_id
        ]


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    name, options = LOOPS[request.param]
    return name, options or {}


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
