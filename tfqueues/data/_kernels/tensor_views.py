"""Views PyTorch's tensors as arrays, through DLPack's C exchange API.

`Tensor.numpy` takes longer than copying a small tensor into its batch many times.
"""

import sys

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.exc import PyErr_Clear
from cython.cimports.cpython.pycapsule import PyCapsule_GetPointer, PyCapsule_IsValid
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.memory import make_view
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.data._kernels.tensor_views import ExchangeApi, TensorDescription

cnp.import_array()

CPU_DEVICE_TYPE = cython.declare(cython.int, 1)
FLOAT_TYPE_CODE = cython.declare(cython.int, 2)
MAX_RANK = cython.declare(cython.int, 32)
TYPE_CODE_COUNT = cython.declare(cython.int, 7)
# The dtype, or None, at the index `9 * type_code + itemsize`.
DTYPES = cython.declare(list, [None] * (9 * TYPE_CODE_COUNT))
for _dtype in map(np.dtype, "?bBhHiIlLefd"):
    DTYPES[9 * {"i": 0, "u": 1, "f": 2, "b": 6}[_dtype.kind] + _dtype.itemsize] = _dtype

_tensor_type = cython.declare(object, None)
_exchange_api = cython.declare(cython.pointer[ExchangeApi], cython.NULL)


@cython.cfunc
@cython.exceptval(-1)
def is_plain_tensor(value: object) -> cython.int:
    """Return whether the exact type of `value` is `torch.Tensor`."""
    global _tensor_type, _exchange_api
    if _tensor_type is None:
        if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None):
            return False
        capsule = getattr(type(value), "__dlpack_c_exchange_api__", None)
        if PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
            api = cython.cast(
                cython.pointer[ExchangeApi],
                PyCapsule_GetPointer(capsule, b"dlpack_exchange_api"),
            )
            if api.major_version == 1 and api.describe_tensor != cython.NULL:
                _exchange_api = api
        _tensor_type = type(value)
    return type(value) is _tensor_type


@cython.cfunc
def view_tensor(tensor: object) -> object:
    """Return the values of a plain tensor as an array, which may share its memory.

    Returns None if the tensor has a gradient, or a device, layout or dtype that NumPy lacks.
    """
    description = cython.declare(TensorDescription)
    dims = cython.declare(cnp.npy_intp[32])
    if (dtype := _describe_contiguous(tensor, cython.address(description))) is not None:
        for axis in range(description.rank):
            dims[axis] = description.shape[axis]
        data: cython.p_char = description.data + description.byte_offset
        return make_view(tensor, data, dtype, description.rank, dims)
    try:
        return tensor.numpy(force=True) if tensor.is_cpu and not tensor.requires_grad else None
    except (RuntimeError, TypeError):
        return None


@cython.cfunc
@cython.exceptval(-1)
def copy_tensor(tensor: object, rows: cnp.ndarray, row: cython.Py_ssize_t) -> cython.int:
    """Copy a plain tensor to `rows[row]` if it is contiguous and has that dtype and shape."""
    description = cython.declare(TensorDescription)
    dtype = _describe_contiguous(tensor, cython.address(description))
    if dtype is not rows.descr or description.rank + 1 != cnp.PyArray_NDIM(rows):
        return False
    nbytes: cython.Py_ssize_t = cnp.PyArray_ITEMSIZE(rows)
    for axis in range(description.rank):
        if description.shape[axis] != cnp.PyArray_DIM(rows, axis + 1):
            return False
        nbytes *= description.shape[axis]
    target: cython.p_char = cnp.PyArray_BYTES(rows) + row * nbytes
    thread_state: cython.p_void = release_gil_if_large(nbytes)
    memcpy(target, description.data + description.byte_offset, nbytes)
    reacquire_gil(thread_state)
    return True


@cython.cfunc
def _describe_contiguous(tensor: object, description: cython.pointer[TensorDescription]) -> object:
    """Fill `description`, and return the dtype, or None unless the memory is that of an array."""
    if _exchange_api == cython.NULL or tensor.requires_grad:
        return None
    if _exchange_api.describe_tensor(cython.cast(cython.p_void, tensor), description):
        PyErr_Clear()  # DLPack cannot describe a sparse or a quantized tensor.
        return None
    if (
        description.device_type != CPU_DEVICE_TYPE
        or description.lane_count != 1
        or description.rank > MAX_RANK
        or description.data == cython.NULL
        or description.type_code >= TYPE_CODE_COUNT
        or description.bit_count & 7
        or description.bit_count > 64
    ):
        return None
    size: cnp.npy_intp = 1
    for axis in range(description.rank - 1, -1, -1):
        is_strided: cython.bint = (
            description.strides != cython.NULL and description.strides[axis] != size
        )
        if is_strided and description.shape[axis] != 1:
            return None
        size *= description.shape[axis]
    # The imaginary part of a conjugate is negated lazily, and is contiguous if it has one element.
    if size == 1 and description.type_code == FLOAT_TYPE_CODE and tensor.is_neg():
        return None
    return DTYPES[9 * description.type_code + description.bit_count // 8]
