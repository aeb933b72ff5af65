"""`normalize_images` gives the same values in each library, on the device of its input."""

import numpy as np
import pytest

import tfqueues as tfq
from images.samples import encode_image, make_dataset, make_noise
from tfqueues.data import normalize_images
from tfqueues.errors import InvalidArgumentError

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGES = np.stack([make_noise(120, 130, seed) for seed in range(5)])
EXPECTED = (IMAGES / 255 - MEAN) / STD


@pytest.fixture(params=["numpy", "torch", "jax.numpy"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.mark.parametrize("channels_first", [None, False, True])
@pytest.mark.parametrize("index", [slice(None), 0, slice(0)], ids=["batch", "image", "empty"])
def test_values_and_layout(library, channels_first, index):
    images = library.asarray(IMAGES[index])
    result = normalize_images(images, MEAN, STD, channels_first=channels_first)
    expected = EXPECTED[index]
    if library.__name__ == "torch" if channels_first is None else channels_first:
        expected = np.moveaxis(expected, -1, -3)
    assert (type(result), result.dtype) == (type(images), library.float32)
    assert np.asarray(result).flags.c_contiguous
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_dtype_may_be_a_name_or_a_type(library):
    for dtype in "float16", library.float16:
        result = normalize_images(library.asarray(IMAGES), dtype=dtype, channels_first=False)
        assert result.dtype == library.float16
        np.testing.assert_allclose(result, IMAGES / 255, atol=5e-4)


def test_map_normalizes_the_field_of_each_batch():
    images = make_dataset(map(encode_image, IMAGES)).decode_images((120, 130))
    [batch] = images.batch(5).map(normalize_images)
    np.testing.assert_allclose(batch["image"], IMAGES / 255, atol=1e-6)
    assert batch["label"].tolist() == list(range(5))


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (EXPECTED, {}, "must be uint8"),
        (IMAGES[0, 0], {}, r"shape \(130, 3\)"),
        (IMAGES.transpose(0, 3, 1, 2), {"mean": MEAN}, "1 or 130 values"),
        (IMAGES, {"std": (1, 0, 1)}, "std must be positive"),
        (IMAGES, {"dtype": np.int32}, "floating-point"),
        ({"jpg": IMAGES}, {}, "field='image'"),
    ],
)
def test_invalid_argument_is_rejected(images, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        normalize_images(images, **options)


def test_list_is_rejected():
    with pytest.raises(TypeError, match="got list"):
        normalize_images([IMAGES])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batches_are_normalized_on_device(device, dtype):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    images = make_dataset(map(encode_image, IMAGES)).repeat(40).decode_images((120, 130))
    # The results are compared at the end, after the memory of the host batches has been reused.
    with tfq.prefetch_to_device(images.batch(8), device, "torch") as batches:
        results = [normalize_images(batch, MEAN, STD, dtype=dtype) for batch in batches]
    assert len(results) == 25
    for batch in results:
        assert (batch["image"].device.type, batch["image"].dtype) == (device, getattr(torch, dtype))
        expected = torch.tensor(EXPECTED[batch["label"].tolist()]).permute(0, 3, 1, 2)
        error = (batch["image"].cpu().double() - expected).abs().max()
        assert error < (1e-5 if dtype == "float32" else 1e-2)
