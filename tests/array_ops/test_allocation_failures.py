"""A failed allocation in an array op or an Example kernel changes no operand or later result."""

import copy

import numpy as np
import pytest
from support.allocation_faults import check_allocation_failures

from array_ops.calls import CALLS
from tfqueues import array_ops as ops
from tfqueues import records

OP_NAMES = "dynamic_partition dynamic_stitch inplace_add inplace_update strided_slice_assign"


@pytest.mark.parametrize("name", OP_NAMES.split())
def test_array_op_is_atomic_under_allocation_failure(name):
    op, arguments = getattr(ops, name), {**CALLS[name][0], **CALLS[name][1]}
    for parameter in arguments.keys() & {"v", "value"}:
        arguments[parameter] = arguments[parameter] + 100
    assert check_allocation_failures(
        lambda: copy.deepcopy(arguments), lambda operands: op(**operands), dict
    )


def test_examples_round_trip_after_allocation_failure():
    features = {
        "words": records.VarLenFeature("string"),
        "missing": records.FixedLenFeature([], "string", b"default"),
    }
    assert check_allocation_failures(
        lambda: {"words": [b"first", b"second"], "weights": np.ones(3, np.float32)},
        lambda example: records.parse_example([records.serialize_example(example)], features),
        dict,
    )
