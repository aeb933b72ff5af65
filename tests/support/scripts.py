"""Running Python code in another process."""

import functools
import multiprocessing
import subprocess
import sys
import textwrap
import traceback
import warnings


def run_script(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def run_in_forked_process(function):
    """Decorate `function` so that each call runs in a child process that has no other threads."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return _call_in_forked_process(functools.partial(function, *args, **kwargs))

    return wrapper


def _call_in_forked_process(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_outcome():
        try:
            sender.send((function(), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    process = context.Process(target=send_outcome)
    with sender, warnings.catch_warnings(action="ignore"):  # JAX warns of every fork.
        process.start()
    with receiver:
        try:
            result, failure = receiver.recv()
        finally:
            process.join()
    assert failure is None, failure
    return result
