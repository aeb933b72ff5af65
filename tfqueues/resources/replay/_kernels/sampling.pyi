from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

class ReplaySample(NamedTuple):
    elements: Any
    keys: NDArray[np.int64]
    weights: NDArray[np.float32]

class NStepSample(NamedTuple):
    elements: Any
    keys: NDArray[np.int64]
    weights: NDArray[np.float32]
    discounts: NDArray[np.float32]

class SequenceSample(NamedTuple):
    elements: Any
    keys: NDArray[np.int64]
    weights: NDArray[np.float32]
    mask: NDArray[np.bool_]
