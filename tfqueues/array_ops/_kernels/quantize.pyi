from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DType

NO_ROUNDING: int
HALF_TO_EVEN: int
HALF_UP: int
HALF_AWAY_FROM_ZERO: int

def quantize_values(
    values: Array, params: Array, inner_size: int, rounding: int, dtype: DType
) -> Array: ...
def split_gradients(gradients: Array, inputs: Array, params: Array) -> tuple[Array, Array]: ...
