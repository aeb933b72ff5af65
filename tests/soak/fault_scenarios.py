"""Scenarios in which connections are cut or partitioned, and owners are suspended or killed."""

import os
import random
import signal
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from fuzzing.frame_properties import HEADER, encode_messages
from support.callers import HandleCaller, ThreadCaller
from support.tcp_faults import REPLIES, REQUESTS, connect_as_client, get_tcp_address, share_over_tcp
from support.waiting import TIMEOUT_SECONDS

import tfqueues as tfq
from soak.adapters import ADAPTER_CLASSES
from soak.scenarios import (
    PROCESS_CONTEXT,
    CancellingClient,
    DirectClient,
    ResourceScenario,
    identity,
)
from tfqueues.errors import UnavailableError
from tfqueues.remote._protocol import CALL
from tfqueues.remote._tcp_sockets import connect_tcp_socket

# Longer than a client waits for an unresponsive owner.
LONG_OUTAGE_SECONDS = 0.6


def choose_outage_seconds(rng):
    return LONG_OUTAGE_SECONDS if rng.random() < 0.03 else rng.random() / 100


def add_faulty_peer(stack, rng, token):
    """Connect a peer that has no secret, sends an invalid or truncated frame, or never reads."""
    fault = rng.choice(["wrong secret", "silent", "oversized", "truncated", "never reads"])
    address = get_tcp_address()
    if fault == "wrong secret":
        with suppress(ConnectionError):
            connect_tcp_socket(replace(address, secret=b"wrong"))
            raise AssertionError("the listener accepted a wrong secret")
    elif fault == "silent":
        stack.enter_context(socket.create_connection((address.host, address.port)))
    else:
        requests = encode_messages(*[(token, "statistics", (), {})] * 50)
        data = {
            "oversized": HEADER.pack(CALL, 0, 0, 1, 1 << 40),
            "truncated": requests[: rng.randrange(len(requests))],
            "never reads": requests,
        }[fault]
        stack.enter_context(connect_as_client()).sendall(data)


def run_network_fault_scenario(rng, width, callers):
    """Check that cuts and partitions at random bytes lose and duplicate no element."""
    adapter = rng.choice(ADAPTER_CLASSES)(width)
    resource = adapter.make_resource(tfq)
    handle, fault_rng = share_over_tcp(resource), random.Random(rng.random())

    def inject_faults():
        with ExitStack() as stack:
            while not resource.is_closed():
                direction = fault_rng.choice([REQUESTS, REPLIES])
                byte_count = fault_rng.randrange(fault_rng.choice([200, 2000 + 40 * width]))
                is_partition = fault_rng.random() < 0.3
                handle._endpoint.inject_fault(direction, byte_count, is_partition)
                add_faulty_peer(stack, fault_rng, handle._token)
                time.sleep(choose_outage_seconds(fault_rng))
                if is_partition:
                    handle._endpoint.end_partition()
        handle._endpoint.end_partition()

    clients = [
        DirectClient(lambda _: handle),
        *(CancellingClient(HandleCaller(caller, lambda _: handle)) for caller in callers),
    ]
    scenario = ResourceScenario(adapter, resource, rng.random())
    element_count = scenario.run(clients, tfq.share, inject_faults, handle.is_closed)
    handle._endpoint.disconnect_owner()
    return element_count


def _run_owner(adapter, name):
    handles = tfq.share(adapter.make_resource(tfq), name), tfq.share(tfq.Latest(), f"{name}-latest")
    while handles:
        signal.pause()


def run_owner_fault_scenario(rng, width, clients):
    """Check the elements while a named owner is suspended at random times, and then kill it."""
    adapter, name = rng.choice(ADAPTER_CLASSES)(width), f"soak-{os.getpid()}"
    fault_rng = random.Random(rng.random())
    owner = PROCESS_CONTEXT.Process(target=_run_owner, args=(adapter, name), daemon=True)
    owner.start()

    def suspend_owner():
        while not handle.is_closed():
            os.kill(owner.pid, signal.SIGSTOP)
            time.sleep(choose_outage_seconds(fault_rng))
            os.kill(owner.pid, signal.SIGCONT)
            time.sleep(fault_rng.random() / 100)

    try:
        handle = tfq.connect(name, TIMEOUT_SECONDS)
        scenario = ResourceScenario(adapter, handle, rng.random())
        element_count = scenario.run(clients, identity, suspend_owner, handle.is_closed)
        pending = ThreadCaller().start(tfq.connect(f"{name}-latest", TIMEOUT_SECONDS), "get")
    finally:
        owner.kill()
        owner.join()
        owner.close()
    assert isinstance(pending.future.exception(TIMEOUT_SECONDS), UnavailableError)
    return element_count
