"""Two-component staging areas on TensorFlow's eager ops. Its own classes require a graph."""

import itertools

import pytest

_shared_names = (f"eager_staging{n}" for n in itertools.count())


class EagerOps:
    def __init__(self, dtype, ordered=False):
        self.ops = pytest.importorskip("tensorflow.python.ops.gen_data_flow_ops")
        self.dtypes, self.name, self.ordered = [dtype] * 2, next(_shared_names), ordered


class EagerArea(EagerOps):
    def put(self, values):
        self.ops.stage(values, shared_name=self.name)

    def get(self):
        return self.ops.unstage(self.dtypes, shared_name=self.name)

    def peek(self, index):
        return self.ops.stage_peek(index, self.dtypes, shared_name=self.name)

    def size(self):
        return self.ops.stage_size(self.dtypes, shared_name=self.name)

    def clear(self):
        self.ops.stage_clear(self.dtypes, shared_name=self.name)


class EagerMap(EagerOps):
    def run_op(self, op, *args, dtypes=None):
        function = getattr(self.ops, f"ordered_map_{op}" if self.ordered else f"map_{op}")
        return function(*args, dtypes or self.dtypes, shared_name=self.name)

    def put(self, key, values, indices):
        self.run_op("stage", key, indices, values)

    def get(self, key, indices=(0, 1)):
        dtypes = self.dtypes[: len(indices)]
        if key is None:
            return tuple(self.run_op("unstage_no_key", indices, dtypes=dtypes))
        return key, self.run_op("unstage", key, indices, dtypes=dtypes)

    def peek(self, key, indices):
        return self.run_op("peek", key, indices, dtypes=self.dtypes[: len(indices)])

    def size(self):
        return self.run_op("size")

    def incomplete_size(self):
        return self.run_op("incomplete_size")
