"""Conversion of enqueued values: each is converted exactly, in any memory layout, or rejected."""

import array
import collections
import datetime
import enum
import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal
from support.callers import ThreadCaller

from tfqueues import FIFOQueue, PaddingFIFOQueue, share
from tfqueues._specs.conversion import to_array
from tfqueues._specs.dtypes import get_dtype_family
from tfqueues.errors import InvalidArgumentError

DETERMINISTIC_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=300)
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NUMBERS = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
ML_DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int2", "int4", "uint4"]


class Color(enum.IntEnum):
    RED = 3


class Split(str, enum.Enum):  # noqa: UP042 - unlike a StrEnum, its str() is its name.
    TRAIN = "train"


class Subclass(np.ndarray):
    pass


class ArrayInterfaceImage:
    """Exports its pixels as a Pillow image does."""

    @property
    def __array_interface__(self):
        return {"shape": (2, 2), "typestr": "|u1", "data": b"\1\2\3\4", "version": 3}


def round_trip(dtype, value, shape=None):
    queue = FIFOQueue(1, [dtype], None if shape is None else [shape])
    queue.enqueue([value])
    return queue.dequeue()


def round_trip_rows(dtype, rows, shape=None):
    queue = FIFOQueue(None, [dtype], None if shape is None else [shape])
    queue.enqueue_many([rows])
    return queue.dequeue_many(len(queue))


def assert_same(result, expected):
    expected = np.asarray(expected)
    # A single string has no dtype, or one that is only as wide as the string.
    result = np.asarray(result, expected.dtype if isinstance(result, str | bytes) else None)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype == object:
        assert [(type(x), x) for x in result.flat] == [(type(x), x) for x in expected.flat]
    else:
        assert result.tobytes() == expected.tobytes()


def assert_converts(dtype, value, expected):
    """Check `enqueue` and `enqueue_many`, each with and without a declared shape."""
    cases = [(round_trip, value)]
    if dtype != "bool":  # Unlike an array, a list of numbers never becomes bool.
        cases.append((round_trip_rows, [value]))
    if isinstance(expected, type):
        for (round_trip_function, argument), shape in itertools.product(cases, [None, ()]):
            with pytest.raises(expected, match="component 0: expected"):
                round_trip_function(dtype, argument, shape)
        return
    expected = np.array(expected, object if dtype in ("string", bytes, str) else dtype)
    for (round_trip_function, argument), shape in itertools.product(cases, [None, expected.shape]):
        assert_same(
            round_trip_function(dtype, argument, shape),
            expected if round_trip_function is round_trip else expected[None],
        )


@pytest.mark.parametrize(
    ("value", "outcomes"),
    [
        (7, (7, 7, TypeError, TypeError)),
        (1, (1, 1, TypeError, TypeError)),
        (2**31, (ValueError, 2**31, TypeError, TypeError)),
        (2**70, (ValueError, 2.0**70, TypeError, TypeError)),
        (10**400, (ValueError, ValueError, TypeError, TypeError)),
        (1.0, (TypeError, 1, TypeError, TypeError)),
        (1e40, (TypeError, np.inf, TypeError, TypeError)),
        (np.nan, (TypeError, np.nan, TypeError, TypeError)),
        (True, (1, 1, True, TypeError)),
        (1j, (TypeError, TypeError, TypeError, TypeError)),
        ("1é\0", (TypeError, TypeError, TypeError, b"1\xc3\xa9\0")),
        (b"1\0", (TypeError, TypeError, TypeError, b"1\0")),
        (np.int64(2), (2, 2, True, TypeError)),
        (np.uint64(2**63), (ValueError, 2**63, True, TypeError)),
        (np.float64(1.5), (TypeError, 1.5, True, TypeError)),
        (np.True_, (1, 1, True, TypeError)),
        (np.timedelta64(1, "ns"), (TypeError, TypeError, TypeError, TypeError)),
        (np.array([0, -2]), ([0, -2], [0, -2], [False, True], TypeError)),
        (np.array([2**31]), (ValueError, [2**31], [True], TypeError)),
        (np.array([1.7]), (TypeError, [1.7], [True], TypeError)),
        (np.array([1j]), (TypeError, TypeError, [True], TypeError)),
        (np.array([1, 2], object), ([1, 2], [1, 2], TypeError, TypeError)),
        ([np.float64(1.5)], (TypeError, [1.5], TypeError, TypeError)),
        ([1, 2.5], (TypeError, [1, 2.5], TypeError, TypeError)),
        ([1, "a"], (TypeError, TypeError, TypeError, TypeError)),
        ([], ([], [], [], [])),
        (np.array([]), ([], [], [], [])),
        (None, (ValueError, ValueError, ValueError, ValueError)),
        ([None], (ValueError, ValueError, ValueError, ValueError)),
        ([[1], [1, 2]], (ValueError, ValueError, ValueError, ValueError)),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_conversion_table(value, outcomes):
    for dtype, expected in zip(["int32", "float32", "bool", "string"], outcomes, strict=True):
        assert_converts(dtype, value, expected)


@pytest.mark.parametrize("dtype", [*INTEGERS, "int4", "uint4"])
def test_integers_convert_up_to_dtype_limits_and_never_wrap(dtype):
    limits = ml_dtypes.iinfo(dtype)
    low, high = int(limits.min), int(limits.max)
    assert_converts(dtype, [low, high], [low, high])
    for value in (low, high):
        assert_converts(dtype, value, value)
    for value in (low - 1, high + 1):
        for form in (value, [0, value], np.array([value]), np.array(value)[()]):
            assert_converts(dtype, form, ValueError)


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("int32", Color.RED, 3),
        ("float32", [Color.RED], [3]),
        (str, Split.TRAIN, "train"),
        (bytes, [Split.TRAIN], [b"train"]),
        ("int32", enum.Enum("Plain", "A").A, TypeError),
        ("int32", range(3), [0, 1, 2]),
        ("int32", (1, 2), [1, 2]),
        ("int32", collections.deque([1, 2]), [1, 2]),
        ("int32", array.array("h", [1, 2]), [1, 2]),
        ("uint8", memoryview(b"\1\2"), [1, 2]),
        ("uint8", bytearray(b"\1\2"), [1, 2]),
        ("float32", ArrayInterfaceImage(), [[1, 2], [3, 4]]),
        ("int32", np.arange(2).view(Subclass), [0, 1]),
        ("int32", np.ma.array([1, 2]), [1, 2]),
        ("int32", np.ma.array([1, 2], mask=[0, 1]), ValueError),
        ("float32", np.ma.masked, ValueError),
        ("int32", (i for i in range(3)), TypeError),
        ("int32", {1, 2}, TypeError),
        ("int32", {0: 5}, TypeError),
        ("int32", collections.UserDict({0: 5}), TypeError),
        (str, collections.UserDict(a="b"), TypeError),
        ("int64", [np.uint64(2**62 + 1), np.int64(-1)], [2**62 + 1, -1]),
        ("float32", [np.float32(1), 2**70], [1, 2.0**70]),
        ("complex64", [1j, 2**70], [1j, 2.0**70]),
        ("float32", [ml_dtypes.float8_e4m3fn(1), np.int8(127)], [1, 127]),
        ("bfloat16", 1e40, np.inf),
        ("float8_e4m3fn", [448, np.nan], [448, np.nan]),
        ("float8_e4m3fn", 1000.0, ValueError),
        ("float4_e2m1fn", np.nan, ValueError),
        ("M8[s]", datetime.datetime(2020, 1, 2), "2020-01-02"),
        ("M8[s]", "2020-01-02", "2020-01-02"),
        ("M8[s]", np.datetime64("NaT", "ns"), "NaT"),
        ("M8[s]", np.datetime64(1, "ms"), ValueError),
        ("M8[ns]", np.datetime64("3000-01-01"), ValueError),
        ("M8[s]", 5, TypeError),
        ("m8[ms]", datetime.timedelta(seconds=2), 2000),
        ("S3", "ab", b"ab"),
        ("U3", np.array(["abc"], "U9"), ["abc"]),
        ("U3", "abcd", ValueError),
        ("S3", b"a\0", ValueError),
        ("U3", [1, "a"], TypeError),
        ("u1,U2", (1, "ab"), (1, "ab")),
        ("u1,U2", (1.7, "ab"), TypeError),
        ("u1,U2", (300, "ab"), ValueError),
        ("u1,U2", (1, "abc"), ValueError),
        ("u1,f4", [1, 2], TypeError),
        ("float32", [np.timedelta64(1, "ns"), 1.5], TypeError),
        ("u1,2f4", (1, [2, 3]), (1, [2, 3])),
        ("u1,f4", np.array((1, 0.1), ">i8,f8"), (1, 0.1)),
    ],
    ids=lambda value: type(value).__name__ if "0x" in repr(value) else repr(value)[:24],
)
def test_common_values_convert_exactly_or_are_rejected(dtype, value, expected):
    assert_converts(dtype, value, expected)


def test_cyclic_list_is_rejected():
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    assert_converts("int32", cyclic_list, ValueError)


@pytest.mark.parametrize("dtype", [*NUMBERS, *ML_DTYPES, "longdouble", "M8[s]", "U3", "u1,f8"])
def test_rank_0_result_is_numpy_scalar(dtype):
    value = np.ones((), dtype)
    for shape, form in itertools.product([None, ()], [value, value[()]]):
        result = round_trip(dtype, form, shape)
        assert type(result) is type(value[()])
        assert result == value[()]


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(ML_DTYPES, 2)))
def test_ml_dtypes_convert_by_value_among_themselves(source, target):
    is_rejected = "float" in source and "int" in target
    assert_converts(target, np.ones(2, source), TypeError if is_rejected else [1, 1])


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        (int, "int64"),
        (float, "float64"),
        (bool, "bool"),
        (np.float32, "float32"),
        (">f4", "float32"),
        (np.dtype("u2"), "uint16"),
        (ml_dtypes.bfloat16, "bfloat16"),
        ("string", bytes),
        (np.bytes_, bytes),
        (np.dtypes.StringDType(), str),
        (object, object),
    ],
)
def test_numpy_dtype_spellings(spelling, expected):
    assert FIFOQueue(1, spelling).dtypes == [np.dtype(expected)]


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize(
    ("module", "constructor_name"),
    [("torch", "tensor"), ("jax.numpy", "array"), ("tensorflow", "constant")],
)
def test_framework_dtypes_and_tensors_are_accepted(module, constructor_name, name):
    engine = pytest.importorskip(module)
    expected = np.array([[1, 0, 1], [0, 0, 1]], name)
    dtype = getattr(engine, name)
    tensor = getattr(engine, constructor_name)(expected.tolist(), dtype=dtype)
    for shape in (None, (2, 3)):
        assert_same(round_trip(dtype, tensor, shape), expected)
        assert_same(round_trip(dtype, list(tensor), shape), expected)
    assert_same(round_trip(dtype, tensor[0, 0], ()), expected[0, 0])
    assert_same(round_trip_rows(dtype, tensor, (3,)), expected)
    assert_same(round_trip("complex128", tensor), expected.astype("complex128"))


def test_torch_tensors_with_autograd_or_lazy_state_convert_by_value():
    torch = pytest.importorskip("torch")
    weights = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    assert_converts("float32", weights.T, [[1, 3], [2, 4]])
    assert_converts("float32", weights.bfloat16().T, [[1, 3], [2, 4]])
    assert_converts("float32", weights.sum(), 10)
    assert_converts("complex64", torch.tensor([1 + 1j]).conj(), [1 - 1j])
    assert_converts("int32", weights, TypeError)
    assert_converts("float32", weights.to_sparse(), TypeError)


def test_tensorflow_strings_keep_their_nuls():
    tf = pytest.importorskip("tensorflow")
    assert FIFOQueue(1, tf.string).dtypes == [np.dtype(bytes)]
    assert_converts(bytes, tf.constant(b"a\0"), b"a\0")
    assert_converts(bytes, tf.constant([b"a\0", b""]), [b"a\0", b""])


def test_pandas_values_convert_exactly_or_are_rejected():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4]}, index=[7, 5])
    assert_converts("int32", frame, [[1, 3], [2, 4]])
    assert_converts("float32", frame.a, [1, 2])
    assert_converts(str, pd.Series(["a", "b"]), ["a", "b"])
    assert_converts("int32", pd.Series([1, None], dtype="Int64"), TypeError)
    assert_converts("M8[ns]", pd.Timestamp(1001), 1001)
    assert_converts("M8[ns]", pd.Series([pd.Timestamp(1001, tz="UTC")]), [1001])
    assert round_trip_rows(object, frame, (2,)).tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize("string_type", [bytes, str])
@pytest.mark.parametrize(
    "form",
    [str, np.str_, str.encode, lambda s: np.bytes_(s.encode()), lambda s: bytearray(s.encode())],
)
def test_strings_are_returned_as_declared_type_with_nul_characters(string_type, form):
    texts = ["", "a\0\0", "\0", "é😀\0"]
    expected = [text.encode() if string_type is bytes else text for text in texts]
    assert_converts(string_type, [form(text) for text in texts], expected)
    for text, expected_string in zip(texts, expected, strict=True):
        for shape in (None, ()):
            result = round_trip(string_type, form(text), shape)
            assert (type(result), result) == (string_type, expected_string)


@pytest.mark.parametrize("dtype", ["S", "U", "T", object])
def test_string_arrays_of_any_numpy_kind_are_accepted(dtype):
    assert_converts(bytes, np.array([["a", "bc"]], dtype).T, [[b"a"], [b"bc"]])


def test_invalid_utf8_is_rejected():
    assert_converts(str, b"\xff", ValueError)
    assert_converts(bytes, "\ud800", ValueError)


def test_objects_are_held_by_reference_and_never_unpacked():
    objects = [None, [1, 2], {"a": 1}, (), np.ones(2), "ab", object(), iter([])]
    assert all(round_trip(object, item) is item for item in objects)
    assert list(map(id, round_trip_rows(object, objects))) == list(map(id, objects))
    assert list(map(id, round_trip(object, objects, (8,)))) == list(map(id, objects))


def test_array_items_keep_their_types_as_objects():
    dates = np.array([1, 2], "M8[ns]")
    assert_same(np.array(round_trip_rows(object, dates).tolist()), dates)
    assert round_trip_rows(object, np.ma.array([1, 2], mask=[0, 1]))[1] is np.ma.masked


@pytest.mark.parametrize("rows", [collections.UserDict({0: 5}), iter([1]), "ab", {1}])
def test_rows_of_objects_must_be_sequence(rows):
    with pytest.raises(InvalidArgumentError, match="expected rows of object"):
        round_trip_rows(object, rows)


def make_read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def make_unaligned(values):
    if values.dtype == object:
        return values
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


LAYOUTS = {
    "plain": np.copy,
    "strided": lambda values: values.repeat(2, -1)[..., ::2],
    "every other row": lambda values: values.repeat(2, 0)[::2],
    "reversed": lambda values: values[::-1],
    "fortran": lambda values: values.copy("F"),
    "swapped": lambda values: values.astype(values.dtype.newbyteorder()),
    "read-only": make_read_only,
    "unaligned": make_unaligned,
    "broadcast rows": lambda values: np.broadcast_to(values[:1], values.shape),
    "broadcast items": lambda values: np.broadcast_to(values[..., :1], values.shape),
}
# The dtype, the declared shape and the shape of the enqueued value.
STORAGES = {
    "scalar": ("int32", (), ()),
    "inline": ("int32", (2, 3), (2, 3)),
    "largest inline": ("int16", (1023,), (1023,)),
    "smallest slab": ("int16", (1024,), (1024,)),
    "slab": ("int32", (40, 30), (40, 30)),
    "boxed": ("int32", (None, 3), (2, 3)),
    "any shape": ("int32", None, (2, 3)),
    "empty inline": ("int32", (2, 0), (2, 0)),
    "empty boxed": ("int32", (None, 3), (0, 3)),
    "reference": (bytes, (), ()),
    "boxed strings": (bytes, (2, 3), (2, 3)),
    "object": (object, (), ()),
    "boxed objects": (object, (None, 3), (2, 3)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("storage", STORAGES)
def test_every_memory_layout_is_copied_exactly_during_enqueue(storage, layout):
    dtype, declared_shape, shape = STORAGES[storage]
    values = np.arange(3 * np.prod(shape, dtype=int)).reshape(3, *shape)
    by_reference = dtype in (bytes, object)
    stored = np.dtype(object if by_reference else dtype)
    sources = (
        [values.astype("S").astype(object)] if by_reference else [values.astype(dtype), values]
    )
    for source, uses_enqueue_many in itertools.product(sources, [False, True]):
        queue = (
            PaddingFIFOQueue(3, dtype, [declared_shape])
            if declared_shape
            else FIFOQueue(3, dtype, declared_shape)
        )
        rows = LAYOUTS[layout](source.copy())
        expected = rows.astype(stored, order="C")
        if uses_enqueue_many:
            queue.enqueue_many(rows)
        else:
            for row in rows:
                queue.enqueue(row)
        if rows.flags.writeable:
            rows[...] = 99
        first, rest = queue.dequeue(), queue.dequeue_many(2)
        assert_array_equal(first, expected[0])
        assert_same(rest, expected[1:])
        assert (rest.flags.c_contiguous, rest.flags.writeable) == (True, True)


@pytest.mark.parametrize("invalid_value", ["text", np.ones(3), None])
@pytest.mark.parametrize("size", [2, 2000])
def test_invalid_last_component_stores_nothing(size, invalid_value):
    queue = FIFOQueue(4, ["float32", bytes, "int32"], [(size,), (), ()])
    with pytest.raises((TypeError, ValueError), match="component 2"):
        queue.enqueue((np.ones(size), b"a", invalid_value))
    with pytest.raises((TypeError, ValueError), match="component 2"):
        queue.enqueue_many((np.ones((2, size)), [b"a", b"b"], [1, invalid_value]))
    assert (len(queue), queue.statistics().nbytes) == (0, 0)


BOUNDARY_INTEGERS = [
    sign * (2**bits + step)
    for bits in (0, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)
    for step in (-1, 0, 1)
    for sign in (1, -1)
]
# Converting the last value to float32 through a double would round twice.
integers = st.sampled_from([*BOUNDARY_INTEGERS, 2**60 + 2**36 + 1]) | st.integers(-300, 300)
python_numbers = integers | st.floats() | st.booleans()
fast_path_values = st.one_of(
    python_numbers,
    st.sampled_from(NUMBERS).map(np.dtype).flatmap(hnp.from_dtype),
    st.lists(integers, max_size=3),
    st.lists(python_numbers, max_size=3),
    hnp.arrays("int64", (2,), elements=integers.filter(lambda n: -(2**63) <= n < 2**63)),
    hnp.arrays(st.sampled_from(["i8", ">i8", "f8", ">f8"]), hnp.array_shapes(min_dims=0)),
)


@DETERMINISTIC_SETTINGS
@given(fast_path_values)
def test_compiled_fast_paths_match_python_conversion(value):
    for dtype in map(np.dtype, NUMBERS):
        for shape in (None, np.shape(value)):
            try:
                expected = to_array(value, dtype, get_dtype_family(dtype), None)
            except (TypeError, ValueError) as error:
                with pytest.raises(type(error)):
                    round_trip(dtype, value, shape)
            else:
                assert_same(round_trip(dtype, value, shape), expected)


@pytest.mark.parametrize("byte_order", ["<", ">"])
@pytest.mark.parametrize("enqueue_path", ["immediate", "blocked", "writer"])
def test_large_doubles_are_narrowed_and_copied(byte_order, enqueue_path):
    doubles = np.random.default_rng(0).normal(size=(30, 50)).astype(byte_order + "f8")
    doubles[0, :2] = np.nan, -0.0
    expected, queue = doubles.astype(np.float32), FIFOQueue(1, "float32", [(30, 50)])
    if enqueue_path == "writer":
        with share(queue).writer() as writer:
            writer.enqueue(doubles)
    elif enqueue_path == "blocked":
        queue.enqueue(expected)
        waiter = ThreadCaller().block(queue, "enqueue", doubles)
        queue.dequeue()
        waiter.result()
    else:
        queue.enqueue(doubles)
    doubles[...] = 0
    assert queue.dequeue().tobytes() == expected.tobytes()
    with pytest.raises(InvalidArgumentError, match=r"expected float32\[30, 50\]"):
        queue.enqueue(doubles[1:])


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        ({"a": [5, 6.5], "b": 7}, {"a": [5, 6.5], "b": 7}),
        ({"b": 7, "a": (5, 6.5)}, {"a": [5, 6.5], "b": 7}),
        ({"a": (np.int8(5), np.float32(6.5)), "b": True}, {"a": [5, 6.5], "b": 1}),
        ({"a": (5, 1e6), "b": np.array(7, ">i2")}, {"a": [5, np.inf], "b": 7}),
        ({"a": (5, 6.5), "c": 7}, InvalidArgumentError),
        ({"a": (5, 6.5), "b": 7, "c": 8}, InvalidArgumentError),
        ({"a": [5, 6.5, 7], "b": 7}, InvalidArgumentError),
        ({"a": {0: 5, 1: 6.5}, "b": 7}, InvalidArgumentError),
        (((5, 6.5), 7), InvalidArgumentError),
        ({"a": (5, 6.5), "b": 7.5}, TypeError),
    ],
)
def test_inline_fast_path_falls_back_for_other_structures_and_values(element, expected):
    queue = FIFOQueue.like({"a": (np.int32(0), np.float16(0)), "b": 0}, 1)
    if isinstance(expected, type):
        with pytest.raises(expected):
            queue.enqueue(element)
        assert len(queue) == 0
        return
    queue.enqueue(element)
    assert queue.statistics().nbytes == 14
    assert queue.dequeue() == {"a": tuple(expected["a"]), "b": expected["b"]}
