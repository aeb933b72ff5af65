"""Forked processes that own a resource or call a handle, and that tests kill or suspend."""

import multiprocessing
import os
import signal
import warnings
from contextlib import contextmanager

FORK = multiprocessing.get_context("fork")


@contextmanager
def run_child_process(target, *args):
    process = FORK.Process(target=target, args=args)
    with warnings.catch_warnings(action="ignore"):  # Python and JAX warn of a fork with threads.
        process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextmanager
def run_owner_process(share_resource):
    """Yield a child process, and the result of `share_resource()` in it."""

    def run_owner():
        sender.send(shared := share_resource())
        while shared is not None:
            signal.pause()

    receiver, sender = FORK.Pipe(duplex=False)
    with receiver, sender, run_child_process(run_owner) as process:
        yield process, receiver.recv()


@contextmanager
def suspend_process(process):
    os.kill(process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)
