"""docs/porting.md is complete, and its two scripts agree. The other porting tests run its rows."""

import operator

import numpy as np
import pytest
from support.porting_page import ROWS, ROWS_BY_NAME, find_code_blocks, list_section_names

COUNTS = {"Data flow": 111, "Datasets": 43, "Arrays": 115}
FAMILIES = [
    "Status, error codes",
    "Tensors, dtypes, bfloat16, strings",
    "Flatten, AssertSameStructure",
    "Sessions: run, callables, partial runs, reset; tensor handles",
    "Devices",
    "Executors, cancellation",
    "Servers, clusters",
    "Counters, gauges, samplers; profiler, stat summaries",
    "Record readers and writers; files, globs, URIs",
    "GraphDef import, SavedModel, checkpoints",
    "Building graphs, functions and loops, gradients, graph optimization, XLA, TFLite conversion",
]


def test_every_op_and_family_is_listed_once():
    assert {section: len(list_section_names(section)) for section in COUNTS} == COUNTS
    assert len(ROWS_BY_NAME) == sum(len(row.names) for row in ROWS)
    assert [row.family for row in ROWS if row.family] == FAMILIES


def test_every_row_is_in_a_tested_section():
    assert {row.section for row in ROWS} == {*COUNTS, "Runtime"}
    assert all(row.names for row in ROWS)


def test_uncompared_rows_have_a_note():
    assert [row.names for row in ROWS if not (row.is_compared or row.note)] == []


def test_listed_names_exist_in_tensorflow():
    tf = pytest.importorskip("tensorflow")
    ops = {name.lower() for name in dir(tf.raw_ops)}
    listed = [name for section in COUNTS for name in list_section_names(section)]
    assert [name for name in listed if name.replace("_", "") not in ops] == []
    for name in list_section_names("Runtime"):
        if name.startswith("tf."):
            assert operator.attrgetter(name.removeprefix("tf."))(tf)


def test_ported_script_matches_original():
    pytest.importorskip("tensorflow")
    original, ported = {}, {}
    exec(find_code_blocks("py")[0], original)
    exec(find_code_blocks("python")[0], ported)
    assert len(original["losses"]) == 32
    for result in "losses", "weights":
        np.testing.assert_allclose(ported[result], original[result], rtol=1e-4, atol=1e-6)
