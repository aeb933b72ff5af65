"""Each data-flow row of docs/porting.md behaves like its TensorFlow ops.

These ops have state, so a script of steps runs both as the page's cells and as one graph.
"""

import re
import weakref

import numpy as np
import pytest
from support.porting_graphs import call_raw_op, open_session, tf, v1
from support.porting_page import list_section_names, run_row_code, run_row_in_scope
from support.tensorflow_results import assert_same_values

import tfqueues as tfq

X = np.arange(12, dtype="f4").reshape(6, 2)
KEYS = np.int64([4, 1, 5, 0, 3, 2])
PAIR = {"component_types": [np.int64, np.float32], "shapes": [[], [2]]}
CONSTRUCTOR_OPS = re.compile(
    r"(\w+_queue|barrier|\w*conditional_accumulator|stack|tensor_array(_grad\w*)?)"
)
# Besides their effect, these ops return only a flow or their own input.
WRITE_OPS = re.compile(r"tensor_array_(write|scatter|unpack|split)|stack_push")


class Step:
    """`raw` has the arguments that the op spells differently. Only a last step `raises`."""

    def __init__(self, name, /, raw=None, raises=None, **arguments):
        self.name, self.raw, self.raises, self.arguments = name, raw or {}, raises, arguments
        self.is_constructor = CONSTRUCTOR_OPS.fullmatch(re.sub(r"_v\d$", "", name))


def make_queue_script(queue_type, version):
    declared, raw, rows = {"capacity": 9, **PAIR}, {}, X
    if queue_type == "padding_fifo":
        declared["shapes"], rows = [[], [None]], X[:, :1]
    elif queue_type == "priority":
        declared |= {"component_types": [np.float32], "shapes": [[2]]}
    elif queue_type == "random_shuffle":
        declared |= {"min_after_dequeue": 2, "seed": 7}
        with tf.Graph().as_default():
            raw = dict(zip(["seed", "seed2"], v1.random.get_seed(7), strict=True))
    return [
        Step(f"{queue_type}_queue{version}", raw, **declared),
        Step(f"queue_enqueue{version}", components=[np.int64(9), -X[1]]),
        Step(f"queue_enqueue_many{version}", components=[KEYS, rows]),
        Step(f"queue_size{version}"),
        Step(f"queue_dequeue_many{version}", n=3, **PAIR),
        Step(f"queue_dequeue{version}", **PAIR),
        Step(f"queue_is_closed{version}"),
        Step(f"queue_close{version}", cancel_pending_enqueues=False),
        Step(f"queue_is_closed{version}"),
        # TensorFlow destroys a priority queue's short batch.
        Step(f"queue_dequeue_up_to{version}", n=3 if queue_type == "priority" else 5, **PAIR),
        Step(f"queue_dequeue{version}", raises="OutOfRangeError", **PAIR),
    ]


def make_map_script(prefix):
    def step(name, **arguments):
        return Step(f"{prefix}_{name}", shared_name="area", **arguments)

    one, two = {"dtypes": [np.float32] * 2, "indices": [1]}, {"dtypes": [np.float32] * 2}
    two["indices"] = [0, 1]
    return [
        step("stage", key=np.int64(5), values=[X[0]], **one),
        step("stage", key=np.int64(8), values=[X[1], X[2]], **two),
        step("stage", key=np.int64(6), values=[X[3]], **one),
        step("size", **two),
        step("incomplete_size", **two),
        step("peek", key=np.int64(8), **two),
        step("unstage", key=np.int64(8), **two),
        # Only an ordered map promises which of several keys leaves first.
        *[step("stage", key=np.int64(9), values=[X[0], X[3]], **two)] * (prefix == "ordered_map"),
        step("stage", key=np.int64(7), values=[X[4], X[5]], **two),
        step("unstage_no_key", **two),
        step("stage", key=np.int64(2), values=[X[4], X[5]], **two),
        step("clear", **two),
        step("size", **two),
        step("incomplete_size", **two),
    ]


def make_accumulator_script(prefix):
    return [
        Step(f"{prefix}conditional_accumulator", dtype="float32", shape=[2], reduction_type="SUM"),
        Step(f"{prefix}accumulator_set_global_step", new_global_step=3),
        *(
            Step(f"{prefix}accumulator_apply_gradient", gradient=X[step], local_step=step)
            for step in (2, 3, 4)
        ),
        Step(f"{prefix}accumulator_num_accumulated"),
        Step(f"{prefix}accumulator_take_gradient", num_required=1, dtype="float32"),
    ]


def make_sparse_gradient_step(indices, values):
    return Step(
        "sparse_accumulator_apply_gradient",
        gradient_indices=indices,
        gradient_values=values,
        gradient_shape=[9, 2],
        local_step=0,
        has_known_shape=True,
    )


def make_tensor_array_script(version, *steps):
    declared = {"dtype": "float32", "size": 3, "dynamic_size": True, "clear_after_read": False}
    constructor = Step(f"tensor_array{version}", **declared)
    return [
        constructor,
        *(Step(f"tensor_array_{name}", dtype="float32", **rest) for name, rest in steps),
    ]


def make_tensor_array_scripts(version):
    yield make_tensor_array_script(
        version,
        (f"split{version}", {"value": X, "lengths": [1, 3, 2]}),
        (f"write{version}", {"index": 3, "value": -X}),
        (f"size{version}", {}),
        (f"read{version}", {"index": 1}),
        (f"concat{version}", {}),
        (f"close{version}", {}),
        (f"read{version}", {"index": 1, "raises": "InvalidArgumentError"}),
    )
    yield make_tensor_array_script(
        version,
        (f"scatter{version}", {"indices": [2, 0, 1], "value": X[:3]}),
        (f"gather{version}", {"indices": [1, 2]}),
        (f"grad{version}", {"source": "loss"}),
        (f"write{version}", {"index": 1, "value": X[4]}),
        (f"write{version}", {"index": 1, "value": X[5]}),
        (f"gather{version}", {"indices": [0, 1]}),
    )


def make_stack_script(constructor, version):
    return [
        constructor,
        Step(f"stack_push{version}", elem=X),
        Step(f"stack_push{version}", elem=X[1]),
        Step(f"stack_pop{version}", elem_type="float32"),
        Step(f"stack_close{version}"),
        Step(f"stack_pop{version}", elem_type="float32", raises="InvalidArgumentError"),
    ]


STAGED = {"dtypes": [np.int64, np.float32], "shared_name": "area"}
STACK = {"max_size": 2, "elem_type": "float32"}
SCRIPTS = [
    *(
        make_queue_script(queue_type, version)
        for queue_type in ("fifo", "padding_fifo", "priority", "random_shuffle")
        for version in ("", "_v2")
    ),
    [
        Step("fifo_queue_v2", capacity=9, **PAIR),
        Step("queue_enqueue_many_v2", components=[KEYS, X]),
        Step("fake_queue"),
        Step("queue_size_v2"),
    ],
    [
        Step("barrier", **PAIR),
        Step("barrier_insert_many", component_index=0, keys=["a"], values=KEYS[:1]),
        Step("barrier_insert_many", component_index=1, keys=["c", "a", "b"], values=X[:3]),
        Step("barrier_ready_size"),
        Step("barrier_incomplete_size"),
        Step("barrier_close", cancel_pending_enqueues=True),
        Step("barrier_incomplete_size"),
        Step("barrier_take_many", num_elements=2, allow_small_batch=True, **PAIR),
    ],
    [
        *(Step("stage", values=[KEYS[row], X[row]], **STAGED) for row in range(3)),
        Step("stage_peek", index=1, **STAGED),
        Step("unstage", **STAGED),
        Step("stage_size", **STAGED),
        Step("stage_clear", **STAGED),
        Step("stage_size", **STAGED),
    ],
    make_map_script("map"),
    make_map_script("ordered_map"),
    make_accumulator_script(""),
    make_accumulator_script("resource_"),
    [
        Step("sparse_conditional_accumulator", dtype="float32", shape=[9, 2], reduction_type="SUM"),
        make_sparse_gradient_step([0, 4], X[:2]),
        make_sparse_gradient_step([2, 4, 8], X[3:]),
        Step("sparse_accumulator_take_gradient", num_required=2, dtype="float32"),
    ],
    *(script for version in ("", "_v2", "_v3") for script in make_tensor_array_scripts(version)),
    make_tensor_array_script("", ("unpack", {"value": X}), ("pack", {})),
    make_tensor_array_script(
        "_v3",
        ("write_v3", {"index": 0, "value": X[1]}),
        ("grad_with_shape", {"source": "jacobian", "shape_to_prepend": [5]}),
        ("read_v3", {"index": 0}),
    ),
    make_stack_script(Step("stack_v2", **STACK), "_v2"),
    make_stack_script(Step("stack_v2", **STACK), ""),
    [Step("dynamic_partition", data=X, partitions=[2, 0, 0, 2, 1, 0], num_partitions=4)],
    [Step("dynamic_stitch", indices=[[3, 0], [1, 2, 0]], data=[X[:2], X[3:]])],
    [Step("parallel_dynamic_stitch", indices=[[3, 0], [1, 2, 4]], data=[X[:2], X[3:]])],
]


def run_tensorflow_ops(steps):
    """Run all steps in one session call, which is the lifetime of a tensor array or stack."""
    names, results, handle, dependencies = [step.name for step in steps], [], None, []
    with open_session(*names) as session:
        for step in steps:
            # The first stack ops take the handle of the op that StackV2 replaced.
            name = "stack" if step.name == "stack_v2" and "stack_pop" in names else step.name
            arguments = {"handle": handle, "resource": handle, "flow_in": 0.0}
            with tf.control_dependencies(dependencies):
                result = call_raw_op(name, **arguments | step.arguments | step.raw)
            dependencies = [getattr(item, "op", item) for item in tf.nest.flatten(result)]
            if step.is_constructor and name != "fake_queue":
                handle = tf.nest.flatten(result)[0]
            if step.is_constructor or WRITE_OPS.match(name):
                result = dependencies[0]
            results.append(result[0] if name.startswith("tensor_array_concat") else result)
        return session.run(results)


@pytest.mark.parametrize("steps", SCRIPTS, ids=lambda steps: f"{steps[0].name}-{steps[-1].name}")
def test_script_matches_tensorflow_ops(steps):
    first, last, scope = steps[0].name, steps[-1], {}
    if first == "stage":
        scope["area"] = tfq.StagingArea(STAGED["dtypes"])
    elif first.endswith("map_stage"):
        scope["area"] = tfq.MapStagingArea(["float32"] * 2, ordered=first.startswith("ordered"))
    succeeding = steps[:-1] if last.raises else steps
    for step, expected in zip(succeeding, run_tensorflow_ops(succeeding), strict=True):
        scope.update(step.arguments)
        result = run_row_in_scope(scope, step.name)
        if step.is_constructor:  # Later steps use the new resource.
            scope.update(dict.fromkeys({"array", "queue"} & scope.keys(), result))
        elif expected is not None:
            assert_same_values(result, expected)
    if last.raises:
        with pytest.raises(getattr(tf.errors, last.raises)):
            run_tensorflow_ops(steps)
        scope.update(last.arguments)
        with pytest.raises(getattr(tfq.errors, last.raises)):
            run_row_in_scope(scope, last.name)


def test_record_input_matches_tensorflow(tmp_path):
    path = str(tmp_path / "records")
    with tf.io.TFRecordWriter(path) as writer:
        for number in range(12):
            writer.write(b"%d" % number)
    arguments = {"file_pattern": path, "batch_size": 4, "file_buffer_size": 5}
    with open_session() as session, run_row_code("record_input", **arguments) as source:
        batch = call_raw_op("record_input", **arguments)
        expected = np.stack([session.run(batch) for _ in range(3)])
        actual = np.stack([source.get_yield_op(timeout=20) for _ in range(3)])
    assert actual.shape == expected.shape
    assert_same_values(np.sort(actual, None), np.sort(expected, None))


@pytest.mark.parametrize("name", ["get_session_handle", "get_session_handle_v2"])
def test_session_handle_matches_tensorflow(name):
    with open_session() as native:
        op_output = call_raw_op(name, value=2 * tf.constant(X))
        native.run(op_output)
        # The second version's handle is opaque, but both keep the tensor under this key.
        key = f"{op_output.op.name};0;{native.list_devices()[0].name}"
        expected = native.run(2 * call_raw_op("get_session_tensor", handle=key, dtype="float32"))
    with tfq.Session(lambda x: 2 * x, engine="tensorflow") as session:
        handle = run_row_code(name, session=session, batch=X)
        assert isinstance(handle, tf.Tensor)
        assert_same_values(
            run_row_code("get_session_tensor", session=session, handle=handle), expected
        )


def test_deleted_session_tensor_is_freed():
    with tfq.Session(lambda x: 2 * x, engine="tensorflow") as session:
        scope = {"session": session, "batch": X}
        handle_ref = weakref.ref(run_row_in_scope(scope, "get_session_handle"))
        assert handle_ref() is not None
        run_row_in_scope(scope, "delete_session_tensor")
        assert handle_ref() is None


def test_every_name_has_a_check():
    unscripted = {
        "record_input",
        "get_session_handle",
        "get_session_handle_v2",
        "get_session_tensor",
    }
    scripted = {step.name for steps in SCRIPTS for step in steps}
    assert set(list_section_names("Data flow", compared=True)) == scripted | unscripted
    assert list_section_names("Data flow", compared=False) == ["delete_session_tensor"]
