"""Conversion of dtypes to and from JSON, including dtypes that a .npy header cannot describe."""

from typing import Any

import numpy as np

from tfqueues._specs.dtypes import DType, as_dtype, is_from_ml_dtypes
from tfqueues.errors import FailedPreconditionError


def encode_dtype(dtype: DType) -> Any:
    if is_from_ml_dtypes(dtype):
        return ["ml_dtypes", dtype.name]
    if dtype.subdtype is not None:
        return ["subarray", encode_dtype(dtype.base), dtype.shape]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [encode_dtype(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def decode_dtype(description: Any) -> DType:
    dtype: DType
    match description:
        case ["ml_dtypes", str(name)]:
            try:
                dtype = as_dtype(name)
            except TypeError:
                raise FailedPreconditionError(
                    f"The file contains {name} values. Install or upgrade ml_dtypes to read them."
                ) from None
        case ["subarray", base, shape]:
            dtype = np.dtype((decode_dtype(base), tuple(shape)))
        case {"formats": formats}:
            dtype = np.dtype(description | {"formats": list(map(decode_dtype, formats))})
        case _:
            dtype = np.dtype(str(description))
    if dtype.hasobject:  # Bytes from the file would be interpreted as pointers.
        raise ValueError(f"the dtype {dtype} contains Python objects")
    return dtype
