"""Seeded random operands."""

import ml_dtypes
import numpy as np

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "int64"]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
NUMBERS = [*INTEGERS, *FLOATS, "complex64", "complex128"]
DTYPES = [*NUMBERS, "bool", "object"]


class OperandGenerator:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def draw_int(self, low, high):
        """Return an integer from `low` to `high`, inclusive."""
        return int(self.rng.integers(low, high + 1))

    def draw_ints(self, count, low, high):
        return [self.draw_int(low, high) for _ in range(count)]

    def draw_bool(self):
        return bool(self.draw_int(0, 1))

    def choice(self, choices):
        return choices[self.draw_int(0, len(choices) - 1)]

    def shape(self, min_rank, max_rank=None, *, empty=True):
        rank = self.draw_int(min_rank, min_rank if max_rank is None else max_rank)
        return [
            0 if empty and not self.draw_int(0, 19) else self.draw_int(1, 5) for _ in range(rank)
        ]

    def randomize_axis_sign(self, axis, rank):
        return axis - rank if self.draw_bool() else axis

    def array(self, shape, dtypes=DTYPES):
        """Return an array of small integers, whose sums are exact in any dtype and order."""
        dtype = np.dtype(self.choice(dtypes) if isinstance(dtypes, list) else dtypes)
        values = np.asarray(self.rng.integers(-9, 10, shape))
        if dtype.kind == "O":
            values = np.array([b"<%d>" % value for value in values.flat], object).reshape(shape)
        elif dtype.kind == "c":
            values = values + 1j * self.rng.integers(-9, 10, shape)
        return self.randomize_layout(
            np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)
        )

    def indices(self, shape, limits):
        values = np.asarray(self.rng.integers(0, limits, shape))
        return self.randomize_layout(values.astype(self.choice(["int32", "int64"])))

    def draw_floats(self, shape, dtype="float32"):
        return self.randomize_layout(np.asarray(self.rng.normal(0, 4, shape), dtype))

    def randomize_layout(self, array):
        """Return `array` as contiguous, column-major, reversed, strided or unaligned."""
        layout = self.draw_int(0, 6) if array.ndim else 0
        if layout == 3:
            return np.asfortranarray(array)
        if layout == 4:
            return np.flip(np.flip(array).copy())
        if layout == 5:
            return np.repeat(array, 2, -1)[..., ::2]
        if layout == 6 and not array.dtype.hasobject:
            return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(
                array.shape
            )
        return array


def make_generators(count=60):
    return map(OperandGenerator, range(count))
