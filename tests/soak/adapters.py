"""Adapters with one interface for producing and consuming element IDs on any resource.

An element's payload repeats its ID `width` times, so that a torn element can be detected.
"""

import numpy as np

from tfqueues.errors import InvalidArgumentError, OutOfRangeError

PRODUCER_COUNT = 6
IDS_PER_PRODUCER = 1024
ID_COUNT = PRODUCER_COUNT * IDS_PER_PRODUCER


class ResourceAdapter:
    """Base class. A call is a pair of a method name and a tuple of arguments.

    Subclasses define `make_resource(classes)`, where `classes` has the resource classes as
    attributes, and `make_put_calls(ids)`, which returns the calls that store those elements.
    """

    take_removes_elements = True
    can_put_block = can_take_block = True
    max_put_size = 1
    max_take_size = 1
    drain_call = "get", ()
    # The errors that a take raises when the resource is empty, whether it is open or closed.
    empty_errors = (OutOfRangeError,)

    def __init__(self, width):
        self.width = width

    def make_payloads(self, ids):
        return np.repeat(np.array(ids, np.int64)[:, None], self.width, 1)

    def verify_payloads(self, ids, payloads):
        """Assert that each payload matches its ID, and return the IDs as a list."""
        assert (np.asarray(payloads) == np.asarray(ids)[..., None]).all(), "an element is torn"
        return np.ravel(ids).tolist()

    def choose_take_call(self, rng):
        return self.drain_call

    def extract_ids(self, result):
        return self.verify_payloads(*result)

    def close_resource(self, resource, rng):
        resource.close()


class FifoQueueAdapter(ResourceAdapter):
    max_put_size, max_take_size = 7, 8
    drain_call = "dequeue", ()

    def make_resource(self, classes):
        return classes.FIFOQueue(5, ["int64"] * 2, [(), (self.width,)])

    def make_put_calls(self, ids):
        if len(ids) > 1:
            return [("enqueue_many", ((ids, self.make_payloads(ids)),))]
        return [("enqueue", ((ids[0], self.make_payloads(ids)[0]),))]

    def choose_take_call(self, rng):
        batch_calls = [
            ("dequeue_many", (3,)),
            ("dequeue_up_to", (self.max_take_size,)),
            ("dequeue_batch", (4, 0.0005)),
        ]
        return rng.choice([self.drain_call, *batch_calls])

    def close_resource(self, resource, rng):
        resource.close(cancel_pending_enqueues=rng.random() < 0.5)


class PaddingQueueAdapter(FifoQueueAdapter):
    def make_resource(self, classes):
        element_bytes = 8 * (self.width + 1)
        return classes.PaddingFIFOQueue(
            None, ["int64"] * 2, [(), (None,)], memory_limit=12 * element_bytes
        )


class PriorityQueueAdapter(FifoQueueAdapter):
    def make_resource(self, classes):
        return classes.PriorityQueue(5, "int64", [(self.width,)])


class ShuffleQueueAdapter(FifoQueueAdapter):
    def make_resource(self, classes):
        return classes.RandomShuffleQueue(5, 2, ["int64"] * 2, [(), (self.width,)])


class StagingAreaAdapter(ResourceAdapter):
    def make_resource(self, classes):
        return classes.StagingArea(["int64"] * 2, [(), (self.width,)], capacity=3)

    def make_put_calls(self, ids):
        return [("put", ([ids[0], self.make_payloads(ids)[0]],))]


class MapStagingAreaAdapter(ResourceAdapter):
    def make_resource(self, classes):
        return classes.MapStagingArea(["int64"] * 2, capacity=3)

    def make_put_calls(self, ids):
        components = enumerate([ids[0], self.make_payloads(ids)[0]])
        return [("put", (ids[0], [component], [index])) for index, component in components]

    def extract_ids(self, result):
        key, components = result
        assert key == components[0]
        return self.verify_payloads(*components)


class BarrierAdapter(ResourceAdapter):
    can_put_block, max_put_size, max_take_size = False, 4, 2
    drain_call = "take_many", (1,)

    def make_resource(self, classes):
        return classes.Barrier(["int64"] * 2, [(), (self.width,)])

    def make_put_calls(self, ids):
        keys, components = list(map(str, ids)), enumerate([ids, self.make_payloads(ids)])
        return [("insert_many", (index, keys, component)) for index, component in components]

    def choose_take_call(self, rng):
        return "take_many", (rng.choice([1, 2]),)

    def extract_ids(self, result):
        _, keys, components = result
        assert list(map(int, keys)) == components[0].tolist()
        return self.verify_payloads(*components)

    def close_resource(self, resource, rng):
        resource.close(cancel_pending_enqueues=True)


class DenseAccumulatorAdapter(ResourceAdapter):
    """A gradient has two rows, each of which is 1 at the index of the element's ID."""

    max_take_size = ID_COUNT
    drain_call = "take_grad", (1,)

    def make_resource(self, classes):
        return classes.ConditionalAccumulator("float32", (2, ID_COUNT), reduction_type="SUM")

    def make_put_calls(self, ids):
        gradient = np.zeros((2, ID_COUNT), np.float32)
        gradient[:, ids] = 1
        return [("apply_grad", (gradient,))]

    def choose_take_call(self, rng):
        return "take_grad", (rng.choice([1, 3]),)

    def extract_ids(self, result):
        assert (result[0] == result[1]).all(), "a gradient is torn"
        return np.repeat(np.arange(ID_COUNT), result[0].astype(int)).tolist()


class SparseAccumulatorAdapter(DenseAccumulatorAdapter):
    def make_resource(self, classes):
        shape = None, self.width
        return classes.SparseConditionalAccumulator("float64", shape, reduction_type="SUM")

    def make_put_calls(self, ids):
        return [("apply_grad", (ids, self.make_payloads(ids)))]

    def extract_ids(self, result):
        return self.verify_payloads(result[0], result[1])


class ReplayBufferAdapter(ResourceAdapter):
    take_removes_elements = can_put_block = False
    drain_call = "sample", (3,)

    def make_resource(self, classes):
        return classes.ReplayBuffer(5, ["int64"] * 2, [(), (self.width,)], prioritized=True)

    def make_put_calls(self, ids):
        return [("add", ((ids[0], self.make_payloads(ids)[0]),))]

    def extract_ids(self, result):
        return self.verify_payloads(*result.elements)


class TrajectoryBufferAdapter(ResourceAdapter):
    """Each producer is an actor, whose frame at each step is filled with the step's ID.

    Producers skip the IDs of failed calls, which makes discontinuities.
    """

    take_removes_elements, max_put_size = False, 4
    drain_call = "sample_n_step", (2, 3, 1.0)

    def make_resource(self, classes):
        example = {name: rows[0] for name, rows in self.make_steps([0]).items()}
        return classes.ReplayBuffer(
            12,
            [value.dtype for value in example.values()],
            [value.shape for value in example.values()],
            list(example),
            prioritized=True,
            actor="actor",
            terminated="done",
            truncated="done",
            reward="reward",
            next_of={"next_obs": "obs"},
            frame_axes={"obs": 0},
            samples_per_insert=0.5,
        )

    def make_steps(self, ids):
        ids = np.array(ids)
        frames = np.stack([self.make_payloads(ids + offset) for offset in range(3)], 1)
        return {
            "obs": frames[:, :2],
            "next_obs": frames[:, 1:],
            "reward": np.ones(len(ids)),
            "done": ids % 7 == 0,
            "actor": ids // IDS_PER_PRODUCER,
        }

    def make_put_calls(self, ids):
        steps = self.make_steps(ids)
        if len(ids) > 1:
            return [("add_many", (steps,))]
        return [("add", ({name: rows[0] for name, rows in steps.items()},))]

    def choose_take_call(self, rng):
        return rng.choice([self.drain_call, ("sample_sequences", (1, 3))])

    def extract_ids(self, result):
        steps = result.elements
        if hasattr(result, "mask"):
            steps = {name: rows[result.mask] for name, rows in steps.items()}
            assert (np.diff(steps["obs"][:, 0, 0]) == 1).all(), "a sequence skips a step"
            assert not steps["done"][:-1].any(), "a sequence crosses episodes"
        ids = steps["obs"][:, 0, 0]
        self.verify_payloads((ids + steps["reward"])[:, None] + [0, 1], steps["next_obs"])
        self.verify_payloads(ids[:, None] + [0, 1], steps["obs"])
        return ids.tolist()


class LatestAdapter(ResourceAdapter):
    take_removes_elements = can_put_block = False

    def make_resource(self, classes):
        return classes.Latest()

    def make_put_calls(self, ids):
        return [("publish", ((ids[0], self.make_payloads(ids)[0]),))]

    def choose_take_call(self, rng):
        return "get", (rng.randrange(200),)

    def extract_ids(self, result):
        return self.verify_payloads(*result[1])


class StackAdapter(ResourceAdapter):
    """Closing frees a stack's elements, so it is checked only for torn and unexpected ones."""

    take_removes_elements = can_put_block = can_take_block = False
    drain_call = "pop", ()
    empty_errors = InvalidArgumentError, OutOfRangeError

    def make_resource(self, classes):
        return classes.Stack(-1, "int64")

    def make_put_calls(self, ids):
        return [("push", (self.make_payloads(ids)[0],))]

    def extract_ids(self, result):
        return self.verify_payloads(result[0], result)


class TensorArrayAdapter(StackAdapter):
    can_take_block = True

    def make_resource(self, classes):
        return classes.TensorArray("int64", ID_COUNT, clear_after_read=False)

    def make_put_calls(self, ids):
        return [("write", (ids[0], self.make_payloads(ids)[0]))]

    def choose_take_call(self, rng):
        return "read", (rng.randrange(PRODUCER_COUNT) * IDS_PER_PRODUCER + rng.randrange(20),)


ADAPTER_CLASSES = [
    *(FifoQueueAdapter, PaddingQueueAdapter, PriorityQueueAdapter, ShuffleQueueAdapter),
    *(StagingAreaAdapter, MapStagingAreaAdapter, BarrierAdapter),
    *(DenseAccumulatorAdapter, SparseAccumulatorAdapter),
    *(ReplayBufferAdapter, TrajectoryBufferAdapter),
    *(LatestAdapter, StackAdapter, TensorArrayAdapter),
]
