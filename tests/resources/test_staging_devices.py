"""Staging areas that store their components on a device."""

import numpy as np
import pytest

import tfqueues as tfq
from tfqueues.errors import DeadlineExceededError, InvalidArgumentError, NotFoundError
from tfqueues.sessions._transfer.cuda import get_gpu_count


@pytest.fixture(params=["torch", "jax", "tensorflow", "numpy"])
def engine(request):
    module = pytest.importorskip(request.param)
    tensor_class = getattr(
        module, {"jax": "Array", "numpy": "ndarray"}.get(request.param, "Tensor")
    )
    return request.param, tensor_class


def test_staging_area_stores_copies_as_engine_tensors(engine):
    engine_name, tensor_class = engine
    dtypes_and_shapes = ["float32", "string", "int32"], [(None,), (), ()]
    area = tfq.StagingArea(*dtypes_and_shapes, memory_limit=4100, device="cpu", engine=engine_name)
    value = np.ones(1000, "float32")
    area.put([value, "a", 3])
    value[:] = 0
    with pytest.raises(DeadlineExceededError):
        area.put([value, "b", 4], timeout=0)
    peeked = area.peek(0)[0]
    assert isinstance(peeked, tensor_class)
    if engine_name in ("torch", "numpy"):
        peeked[:] = 0
    tensor, text, number = area.get()
    assert isinstance(tensor, tensor_class)
    assert (np.asarray(tensor).sum(), text, int(number)) == (1000, b"a", 3)

    area.put([tensor, "c", number])
    if engine_name in ("torch", "numpy"):
        tensor[:] = 0
    assert area.statistics().nbytes == 4000 + 25 + 4
    assert np.asarray(area.get()[0]).sum() == 1000
    with pytest.raises(InvalidArgumentError, match="component 0"):
        area.put([tensor[None], "d", 1])


def test_map_area_joins_and_expires_tensors(engine):
    engine_name, tensor_class = engine
    area = tfq.MapStagingArea(["float32"] * 2, names=["a", "b"], engine=engine_name, device="cpu")
    for key, component_name in (1, "a"), (2, "a"), (1, "b"):
        area.put(key, {component_name: [key, key]})
    tensors = [*area.get(1)[1].values(), area.expire(0)[0].values["a"]]
    assert all(isinstance(tensor, tensor_class) for tensor in tensors)
    assert [np.asarray(tensor).tolist() for tensor in tensors] == [[1, 1], [1, 1], [2, 2]]


def test_missing_device_or_multiple_devices_are_rejected():
    with pytest.raises(NotFoundError):
        tfq.StagingArea(["int32"], device="cuda:0", engine="numpy")
    with pytest.raises(InvalidArgumentError, match="one device"):
        tfq.StagingArea(["int32"], device=["cpu", "cpu"], engine="numpy")


@pytest.mark.cuda
@pytest.mark.skipif(not get_gpu_count(), reason="There is no GPU.")
def test_elements_are_stored_on_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("This build of torch has no CUDA.")
    area = tfq.StagingArea(["float32"], [(1 << 20,)], device="cuda:0", engine="torch")
    initial_bytes, value = torch.cuda.memory_allocated(0), np.empty(1 << 20, "float32")
    for index in range(8):
        value[:] = index
        area.put(value)
    assert torch.cuda.memory_allocated(0) - initial_bytes >= 8 * value.nbytes
    for index in range(8):
        [tensor] = area.get()
        assert tensor.is_cuda
        assert (tensor == index).all()
