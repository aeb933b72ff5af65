"""Run every resource and interface with cancellations, timeouts, signals, closes and faults.

The seed determines each scenario's random choices, but not the timing of the threads.
"""

import argparse
import ctypes
import faulthandler
import gc
import itertools
import random
import statistics
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import psutil
from anyio.from_thread import start_blocking_portal
from support.callers import LOOPS, HandleCaller, LoopCaller, ThreadCaller
from support.waiting import TIMEOUT_SECONDS

import tfqueues as tfq
from soak.adapters import ADAPTER_CLASSES
from soak.fault_scenarios import run_network_fault_scenario, run_owner_fault_scenario
from soak.sample_scenario import (
    run_sample_fault_scenario,
    run_sample_scenario,
    run_sharded_sample_scenario,
)
from soak.scenarios import (
    CancellingClient,
    DirectClient,
    ResourceScenario,
    SignalInterrupt,
    identity,
    run_batcher_scenario,
    run_feed_scenario,
)

LIBC, M_ARENA_MAX = ctypes.CDLL(None), -8
SCENARIO_TIMEOUT_SECONDS = 4 * TIMEOUT_SECONDS
# Each scenario runs at least this many times, even after the deadline.
MIN_ROUND_COUNT = 2
# Payloads that are stored in the record, stored in a slab, and copied without the GIL.
PAYLOAD_WIDTHS = [3, 600, 20_000]
MAX_USAGE_GROWTH = {"megabytes": 30, "descriptors": 10, "threads": 3}


def measure_usage():
    """Return the current value of each quantity in `MAX_USAGE_GROWTH`."""
    gc.collect()
    LIBC.malloc_trim(0)
    process = psutil.Process()
    memory_bytes = process.memory_info().rss
    if "ray" in sys.modules:  # Ray's object store has a fixed size, and becomes resident gradually.
        mappings = process.memory_maps()
        memory_bytes -= sum(mapping.rss for mapping in mappings if "plasma" in mapping.path)
    return memory_bytes >> 20, process.num_fds(), threading.active_count()


def check_usage_growth(samples):
    """Compare the median usage in the last quarter of the run with that in the second quarter."""
    quarter_size = len(samples) // 4
    all_series = zip(*samples, strict=True)
    for (name, max_growth), series in zip(MAX_USAGE_GROWTH.items(), all_series, strict=True):
        early, late = (
            statistics.median(series[index * quarter_size :][:quarter_size]) for index in (1, 3)
        )
        print(f"{name}: {early:g} early, {late:g} late")
        assert late <= early + max_growth, f"{name} grew by more than {max_growth}"


def make_ray_classes(stack):
    """Start Ray, and return a namespace of factories that create resources on its cluster."""
    from support.ray_cluster import HostedResourceFactory, get_node_options, start_loopback_cluster

    stack.enter_context(start_loopback_cluster())
    endpoint = tfq.remote.on_ray(tfq.Latest, ray_options=get_node_options("far"))._endpoint
    return SimpleNamespace(
        **{name: HostedResourceFactory(getattr(tfq, name), endpoint) for name in tfq.__all__}
    )


def make_scenarios(stack, uses_ray):
    """Return functions of a random generator and a width, which return their element counts."""
    portals = [stack.enter_context(start_blocking_portal(*loop)) for loop in LOOPS.values()]
    callers = [ThreadCaller(), *map(LoopCaller, portals)]
    local_clients = [DirectClient(), DirectClient(), *map(CancellingClient, callers)]
    all_clients = [
        *local_clients,
        DirectClient(tfq.share),
        *(CancellingClient(HandleCaller(caller, tfq.share)) for caller in callers),
    ]

    def run_resource_scenario(adapter_class, classes, rng, width):
        adapter = adapter_class(width)
        scenario = ResourceScenario(adapter, adapter.make_resource(classes), rng.random())
        if classes is tfq:
            return scenario.run(all_clients, tfq.share)
        return scenario.run(local_clients, identity)

    classes_by_suffix = {"": tfq} | ({" on Ray": make_ray_classes(stack)} if uses_ray else {})
    scenarios = {
        cls.__name__.removesuffix("Adapter") + suffix: partial(run_resource_scenario, cls, classes)
        for suffix, classes in classes_by_suffix.items()
        for cls in ADAPTER_CLASSES
    }
    for suffix, classes in classes_by_suffix.items():
        clients = all_clients if classes is tfq else local_clients
        scenarios["samples" + suffix] = partial(
            run_sample_scenario, clients=clients, classes=classes
        )
    scenarios["sharded samples"] = partial(run_sharded_sample_scenario, clients=local_clients)
    scenarios["samples with faults"] = partial(run_sample_fault_scenario, callers=callers)
    scenarios |= dict.fromkeys(["feed 1", "feed 2", "feed 3"], run_feed_scenario)
    for index in 1, 2, 3:
        scenarios[f"network faults {index}"] = partial(run_network_fault_scenario, callers=callers)
    scenarios["owner faults"] = partial(run_owner_fault_scenario, clients=local_clients)
    return scenarios | {"Batcher": partial(run_batcher_scenario, clients=all_clients)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ray", action="store_true", help="also host the resources on Ray")
    parser.add_argument("--only", default="", help="run only scenarios whose name contains this")
    options = parser.parse_args()
    faulthandler.enable()
    usage_samples, element_count = [], 0
    # glibc keeps freed memory in each thread's arena, which would look like a leak.
    LIBC.mallopt(M_ARENA_MAX, 1)
    # Python discards an exception that a signal raises inside a finalizer.
    sys.unraisablehook = lambda event: (
        event.exc_type is SignalInterrupt or sys.__unraisablehook__(event)
    )
    with ExitStack() as stack:
        scenarios = make_scenarios(stack, options.ray)
        scenarios = {name: scenarios[name] for name in scenarios if options.only in name}
        if not scenarios:
            parser.error(f"no scenario has {options.only!r} in its name")
        # Without this, each `gc.collect` would traverse the objects of every imported module.
        gc.freeze()
        deadline = time.monotonic() + 60 * options.minutes
        for index, (name, run_scenario) in enumerate(itertools.cycle(scenarios.items())):
            if time.monotonic() > deadline and index >= MIN_ROUND_COUNT * len(scenarios):
                break
            faulthandler.dump_traceback_later(SCENARIO_TIMEOUT_SECONDS, exit=True)
            rng = random.Random(f"{options.seed} {index}")
            try:
                element_count += run_scenario(rng, rng.choice(PAYLOAD_WIDTHS))
            except BaseException as error:
                faulthandler.dump_traceback()  # A blocked call would be on another thread.
                error.add_note(f"in scenario {index} of seed {options.seed}: {name}")
                raise
            usage_samples.append(measure_usage())
    print(
        f"{len(usage_samples):,} scenarios and {element_count:,} elements: "
        "none lost, duplicated or torn"
    )
    check_usage_growth(usage_samples)


if __name__ == "__main__":
    main()
