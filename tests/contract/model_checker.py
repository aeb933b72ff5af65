"""A model checker that runs every interleaving of a few calls on the compiled kernels.

An interface only starts a call, attempts it after a wake-up, or abandons it. Each of those steps
changes the resource under one lock, so a single thread can simulate all the callers.

    python tests/contract/model_checker.py 4  # 4 concurrent calls. The test suite checks 3.
"""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import numpy as np

import tfqueues as tfq
from tfqueues._kernels.waiting.resource import Call, NonBlockingTimeout, list_waiters
from tfqueues._kernels.waiting.sleeper import WILL_RUN, Sleeper
from tfqueues._specs.padding import make_padding
from tfqueues.errors import CancelledError, DeadlineExceededError, OutOfRangeError
from tfqueues.resources.queues._kernels.queue import QueueCore
from tfqueues.resources.queues._kernels.reservation import Reservation
from tfqueues.resources.queues._kernels.store import QueueStore

NON_BLOCKING = NonBlockingTimeout(None)


class InvariantViolation(AssertionError):
    pass


@dataclass(frozen=True)
class Operation:
    """A method call on a resource.

    Attributes:
        start: Starts the call, given the resource and the IDs to store.
        stored_count: The number of IDs that the call stores.
        get_removed_ids: Extracts the removed IDs from the result of the call.
    """

    start: Callable
    stored_count: int = 0
    get_removed_ids: Callable = lambda result: ()


@dataclass(frozen=True)
class Scenario:
    """A type of resource and its operations, which include "put", "take" and "cancel all".

    With `is_symmetric`, the resource's behavior does not depend on the values of the IDs. Calls of
    the same operation are then interchangeable, so they start in one order only.
    """

    create_resource: Callable
    operations: dict[str, Operation]
    get_size: Callable = lambda resource: resource.size()
    is_symmetric: bool = False


QUEUE_OPERATIONS = {
    "put": Operation(lambda queue, ids: queue.enqueue(ids[0], NON_BLOCKING), 1),
    "put two": Operation(lambda queue, ids: queue.enqueue_many(np.array(ids), NON_BLOCKING), 2),
    "reserve": Operation(lambda queue, ids: queue.reserve(), 1),
    "take": Operation(lambda queue, ids: queue.dequeue(NON_BLOCKING), 0, lambda value: [value]),
    "take two": Operation(
        lambda queue, ids: queue.dequeue_many(2, NON_BLOCKING), 0, np.ndarray.tolist
    ),
    "close": Operation(lambda queue, ids: queue.close(timeout=NON_BLOCKING)),
    "cancel all": Operation(lambda queue, ids: queue.close(True)),
}
CLOSE = Operation(lambda resource, ids: resource.close())


def make_queue_scenario(queue):
    """Return a scenario on copies of `queue`. Its spec is reused, because parsing is slow."""
    arguments = queue._spec, make_padding(queue._spec), queue._queue_options

    def create_queue():
        new_queue = type(queue).__new__(type(queue))
        QueueCore.__init__(new_queue, QueueStore(*arguments))
        vars(new_queue).update(vars(queue))
        return new_queue

    queue.reserve()  # Caches the slot shapes.
    return Scenario(create_queue, QUEUE_OPERATIONS, len, is_symmetric=True)


SCENARIOS = {
    "fifo": make_queue_scenario(tfq.FIFOQueue(1, "int64", [()])),
    "shuffle": make_queue_scenario(tfq.RandomShuffleQueue(2, 1, "int64", [()], seed=0)),
    "staging": Scenario(
        lambda: tfq.StagingArea(["int64"], [()], capacity=1),
        {
            "put": Operation(lambda area, ids: area.put(ids, timeout=NON_BLOCKING), 1),
            "take": Operation(lambda area, ids: area.get(timeout=NON_BLOCKING), 0, np.ravel),
            "peek": Operation(lambda area, ids: area.peek(0, timeout=NON_BLOCKING)),
            "cancel all": CLOSE,
        },
        is_symmetric=True,
    ),
    "map": Scenario(
        lambda: tfq.MapStagingArea(["int64"], [()], capacity=1),
        {
            "put": Operation(lambda area, ids: area.put(ids[0], ids, [0], timeout=NON_BLOCKING), 1),
            "take": Operation(lambda area, ids: area.get(timeout=NON_BLOCKING), 0, itemgetter(1)),
            "take by key": Operation(
                lambda area, ids: area.get(0, timeout=NON_BLOCKING), 0, itemgetter(1)
            ),
            "cancel all": CLOSE,
        },
    ),
    "barrier": Scenario(
        lambda: tfq.Barrier(["int64"], [()]),
        {
            "put": Operation(lambda barrier, ids: barrier.insert_many(0, [str(ids)], ids), 1),
            "take": Operation(
                lambda barrier, ids: barrier.take_many(1, timeout=NON_BLOCKING),
                get_removed_ids=lambda result: result[2][0],
            ),
            "take two": Operation(
                lambda barrier, ids: barrier.take_many(2, timeout=NON_BLOCKING),
                get_removed_ids=lambda result: result[2][0],
            ),
            "close": CLOSE,
            "cancel all": Operation(lambda barrier, ids: barrier.close(True)),
        },
        tfq.Barrier.ready_size,
        is_symmetric=True,
    ),
}


class RecordingSleeper(Sleeper):
    """Records a wake-up, unless it is sent during the trial's `muted_step`."""

    is_woken = False

    def wake(self):
        self.is_woken |= not self.mute_flag[0]
        return WILL_RUN


class SimulatedCaller:
    """Makes one call. Its steps are `start`, `attempt`, `publish`, `discard` and `cancel`."""

    call = reservation = slot = None
    has_attempted = False

    def __init__(self, trial, name, loop):
        self.trial, self.name, self.operation = trial, name, trial.scenario.operations[name]
        self.ids = list(itertools.islice(trial.ids, self.operation.stored_count))
        self.loop = loop
        self.is_started = False

    def start(self):
        self.is_started = True
        outcome = self.operation.start(self.trial.resource, self.ids)
        if isinstance(outcome, Reservation):
            self.reservation, outcome = outcome, outcome.start(NON_BLOCKING)
        if isinstance(outcome, Call):
            self.call, self.sleeper = outcome, RecordingSleeper(self.loop)
            self.sleeper.is_woken, self.sleeper.mute_flag = True, self.trial.mute_flag
        else:
            self.finish(outcome)

    def attempt(self):
        self.sleeper.is_woken, self.has_attempted = False, True
        if self.call.attempt(self.sleeper):
            self.finish(self.call.result())

    def finish(self, result):
        self.call = None
        if self.reservation is not None:
            self.slot = self.reservation.create_slot(result)
        else:
            self.trial.stored_ids += self.ids
            self.trial.removed_ids += map(int, self.operation.get_removed_ids(result))

    def publish(self):
        slot, self.slot = self.slot, None
        slot[0] = self.ids[0]
        self.reservation.__exit__(None, None, None)
        self.trial.stored_ids += self.ids

    def discard(self):
        self.slot = None
        self.reservation.__exit__(None, KeyError(), None)

    def cancel(self):
        self.trial.remaining_cancellations -= 1
        self.abandon(DeadlineExceededError("cancelled"))

    def abandon(self, error):
        call, self.call = self.call, None
        if call is not None:
            call.abandon(error)
        self.trial.stored_ids += self.ids[: getattr(error, "enqueued", 0)]


class Trial:
    """One schedule. Wake-ups that are sent during the step named `muted_step` are discarded."""

    def __init__(self, scenario, names, initial_size, uses_event_loops, muted_step):
        self.scenario, self.resource = scenario, scenario.create_resource()
        self.muted_step, self.mute_flag = muted_step, [False]
        self.ids, self.stored_ids, self.removed_ids = itertools.count(), [], []
        self.remaining_cancellations, self.history = 1, []
        self.changes = ()  # The steps that may have changed the resource.
        for _ in range(initial_size):
            self.execute(SimulatedCaller(self, "put", None).start)
        self.callers = [
            SimulatedCaller(self, name, object() if uses_event_loops else None) for name in names
        ]

    def execute(self, step):
        self.history.append(step)
        if self.muted_step:
            self.mute_flag[0] = format_step(step) == self.muted_step
        try:
            step()
        except (CancelledError, DeadlineExceededError, OutOfRangeError) as error:
            step.__self__.abandon(error)

    def list_runnable_steps(self):
        """Return the steps that must eventually run. Cancellations are optional, and excluded."""
        steps, unstarted_name = [], None
        for caller in self.callers:
            if not caller.is_started:
                if caller.name != unstarted_name or not self.scenario.is_symmetric:
                    steps.append(caller.start)
                unstarted_name = caller.name
            elif caller.slot is not None:
                steps += caller.publish, caller.discard
            elif caller.call is not None and caller.sleeper.is_woken:
                steps.append(caller.attempt)
        return steps

    def list_blocked_callers(self):
        return [caller for caller in self.callers if caller.call is not None]

    def list_options(self):
        """Return the possible next steps. None ends the schedule."""
        options = self.list_runnable_steps() or [None]
        if self.remaining_cancellations:
            for caller in self.callers:
                if caller.call is not None:
                    options.append(caller.cancel)
        return options

    def run_option(self, index):
        """Run a step, or check the invariants at the end. Return whether the schedule continues."""
        options = self.list_options()
        # The options differ from those of an earlier trial only if this thread stalled for 50 ms.
        step = options[index % len(options)]
        if step is None:
            self.check_invariants()
            return False
        caller, initial_size = step.__self__, self.scenario.get_size(self.resource)
        was_outside_wait_queue = step == caller.cancel and not caller.has_attempted
        self.execute(step)
        is_outside_wait_queue = caller.call is not None and not caller.has_attempted
        if (
            not (was_outside_wait_queue or is_outside_wait_queue)
            or self.scenario.get_size(self.resource) != initial_size
        ):
            self.changes += ((self.callers.index(caller), step.__name__),)
        return True

    def get_state_key(self):
        """Return a key that is equal for schedules that differ only in steps that changed nothing.

        Those are a `start` that must wait, and a `cancel` before the first attempt.
        """
        key = [self.changes]
        for caller in self.callers:
            key += caller.is_started, caller.call is not None and caller.sleeper.is_woken + 1
        return tuple(key)

    def require(self, condition, problem):
        if not condition:
            steps = "; ".join(map(format_step, self.history))
            raise InvariantViolation(f"{problem}, after: {steps}")

    def check_invariants(self):
        get_size = self.scenario.get_size
        for caller in self.list_blocked_callers():
            initial_size = get_size(self.resource)
            self.execute(caller.attempt)
            is_unchanged = caller.call is not None and get_size(self.resource) == initial_size
            self.require(is_unchanged, "a call missed a wake-up")
        self.execute(SimulatedCaller(self, "cancel all", None).start)
        while steps := self.list_runnable_steps():
            self.execute(steps[0])
        self.require(not self.list_blocked_callers(), "a call missed the wake-up of close")
        for _ in range(get_size(self.resource)):
            self.execute(SimulatedCaller(self, "take", None).start)
        self.require(
            sorted(self.stored_ids) == sorted(self.removed_ids), "an element was lost or duplicated"
        )
        self.require(not list_waiters(self.resource._store), "a waiter was not removed")


def format_step(step):
    return f"{step.__self__.name}: {step.__name__}"


def explore_schedules(create_trial):
    """Check each sequence of options, depth first, and return their number.

    The continuations of a state are run once, however many schedules lead to it.
    """

    def count_continuations(trial, path):
        key = trial.get_state_key()
        if key not in counts_by_state:
            count = 0
            for index in range(len(trial.list_options())):
                if index:
                    trial = create_trial()
                    if not all(map(trial.run_option, path)):
                        continue
                is_unfinished = trial.run_option(index)
                count += count_continuations(trial, (*path, index)) if is_unfinished else 1
            counts_by_state[key] = count
        return counts_by_state[key]

    counts_by_state = {}
    return count_continuations(create_trial(), ())


def check_calls(scenario_name, operation_names, muted_step=None):
    """Check every schedule of the calls: on threads and event loops, at initial sizes 0 and 1."""
    scenario = SCENARIOS[scenario_name]
    return sum(
        explore_schedules(partial(Trial, scenario, operation_names, *case, muted_step))
        for case in itertools.product([0, 1], [False, True])
    )


def check_scenario(scenario_name, call_count):
    """Check every combination of `call_count` operations. Return the number of schedules."""
    operations = SCENARIOS[scenario_name].operations
    combinations = itertools.combinations_with_replacement(operations, call_count)
    return sum(check_calls(scenario_name, names) for names in combinations)


if __name__ == "__main__":
    for name in SCENARIOS:
        print(name, check_scenario(name, int(sys.argv[1])), "schedules", flush=True)
