"""TensorFlow's raw ops by their names on the porting page, and graphs that can run them."""

import inspect
from contextlib import contextmanager

import pytest

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1
OP_TYPES = {name.lower(): name for name in dir(tf.raw_ops)}


def get_op_type(name):
    return OP_TYPES[name.replace("_", "")]


def call_raw_op(name, /, **arguments):
    """Call the op with the `arguments` that it accepts, which differ between its versions."""
    op = getattr(tf.raw_ops, get_op_type(name))
    parameters = inspect.signature(op).parameters
    return op(**{key: value for key, value in arguments.items() if key in parameters})


@contextmanager
def open_session(*names):
    """Yield a session on a new default graph whose producer version supports the ops `names`."""
    with tf.Graph().as_default() as graph:
        removal_versions = [
            graph.op_def_for_type(get_op_type(name)).deprecation.version for name in names
        ]
        if any(removal_versions):
            old_graph_def = v1.GraphDef(
                versions={"producer": min(filter(None, removal_versions)) - 1}
            )
            tf.graph_util.import_graph_def(old_graph_def)
        config = v1.ConfigProto(operation_timeout_in_ms=20_000)
        # The graph optimizers take longer than the ops, and could replace them.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with v1.Session(config=config) as session:
            yield session
