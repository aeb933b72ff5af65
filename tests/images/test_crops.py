"""The crops have torchvision's geometry, and the pixels are within the tolerance of Pillow's."""

import io

import numpy as np
import pytest

from images.samples import (
    Image,
    compute_errors,
    crop_with_pillow,
    decode_file,
    encode_image,
    load_photograph,
    make_dataset,
    make_noise,
)
from tfqueues.data._images.crops import RANDOM_WORD_COUNT, RandomCrop

DEFAULT_CROP = RandomCrop((0.08, 1), (3 / 4, 4 / 3))


def sample_boxes(height, width, count):
    words = np.random.default_rng(0).integers(2**32, size=(count, RANDOM_WORD_COUNT)).tolist()
    return np.array([DEFAULT_CROP.select_box(height, width, row) for row in words])


@pytest.fixture
def selected_boxes(monkeypatch):
    """The list of the random crops that have been selected."""
    boxes, select_box = [], RandomCrop.select_box

    def record_box(*arguments):
        boxes.append(select_box(*arguments))
        return boxes[-1]

    monkeypatch.setattr(RandomCrop, "select_box", record_box)
    return boxes


def compute_random_crop_errors(data, size, count, boxes):
    original = Image.open(io.BytesIO(data))
    elements = list(make_dataset([data] * count).decode_images(size, "random", workers=0, seed=0))
    for element, (top, left, height, width) in zip(elements, boxes[-count:], strict=True):
        crop = original.crop((left, top, left + width, top + height))
        expected = crop.resize((size, size), Image.Resampling.BILINEAR)
        yield compute_errors(element["image"], np.asarray(expected))


def test_center_crop_of_any_shape_is_within_2_levels_of_pillow():
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (1, 300), (300, 2), (2, 3), (16, 16), *rng.integers(1, 120, (150, 2))]
    for height, width in shapes:
        data, size = encode_image(make_noise(height, width)), int(rng.integers(1, 50))
        resize = rng.choice([None, size + int(rng.integers(20))])
        errors = compute_errors(
            decode_file(data, size, resize=resize), crop_with_pillow(data, size, resize)
        )
        assert errors.max() <= 2, (height, width, size, resize)


@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (200, 3), (50, 70), (300, 200)])
def test_random_crop_is_within_2_levels_of_pillow(shape, selected_boxes):
    data = encode_image(make_noise(*shape))
    assert np.max(list(compute_random_crop_errors(data, 32, 20, selected_boxes))) <= 2


@pytest.mark.parametrize("name", ["china", "flower"])
def test_photograph_at_full_scale_is_within_2_levels_of_pillow(name, selected_boxes):
    data = encode_image(load_photograph(name), "JPEG", quality=90)
    assert np.max(list(compute_random_crop_errors(data, 224, 5, selected_boxes))) <= 2
    errors = compute_errors(decode_file(data, 224, resize=256), crop_with_pillow(data, 224, 256))
    assert errors.max() <= 2


@pytest.mark.parametrize("name", ["china", "flower"])
@pytest.mark.parametrize("size", [200, 128, 100, 64, 50, 32])
def test_scaled_decoding_has_mean_error_below_4_levels(name, size, selected_boxes):
    data = encode_image(load_photograph(name), "JPEG", quality=90)
    errors = [
        *compute_random_crop_errors(data, size, 8, selected_boxes),
        compute_errors(decode_file(data, size), crop_with_pillow(data, size)),
    ]
    assert max(map(np.mean, errors)) < 4


def test_jpeg_of_any_shape_decodes_at_any_scale():
    rng = np.random.default_rng(0)
    for height, width in [(1, 4000), (4000, 17), *rng.integers(1, 200, (100, 2))]:
        data = encode_image(np.full((height, width, 3), 200, np.uint8), "JPEG")
        size = tuple(rng.integers(1, 20, 2))
        for crop in "center", "random":
            image = decode_file(data, size, crop=crop, seed=0)
            assert compute_errors(image, np.full((*size, 3), 200)).max() <= 1


def test_rectangular_center_crop_keeps_aspect_ratio():
    pixels = make_noise(20, 30)
    assert np.array_equal(decode_file(encode_image(pixels), (20, 10)), pixels[:, 10:20])
    assert np.array_equal(decode_file(encode_image(pixels), (10, 30)), pixels[5:15])


def test_random_boxes_have_log_uniform_ratio_and_uniform_position():
    top, left, height, width = sample_boxes(1000, 1000, 5000).T
    assert min(top.min(), left.min()) == 0
    assert max((top + height).max(), (left + width).max()) == 1000
    # A box of up to 3/4 of the area fits at any ratio, so no attempt in that range is rejected.
    areas, is_small = height * width / 1e6, height * width < 0.75e6
    quantiles = np.linspace(0, 1, 5)
    for values, expected in [
        (areas, np.linspace(0.08, 0.75, 5)),
        (np.log(width / height) / np.log(4 / 3) / 2, quantiles - 0.5),
        (top / np.maximum(1, 1000 - height), quantiles),
        (left / np.maximum(1, 1000 - width), quantiles),
    ]:
        np.testing.assert_allclose(np.quantile(values[is_small], quantiles), expected, atol=0.03)
    assert areas.max() > 0.98


def test_random_box_of_extreme_aspect_ratio_is_central():
    assert sample_boxes(30, 3000, 3).tolist() == [[0, 1480, 30, 40]] * 3
    assert sample_boxes(3000, 30, 3).tolist() == [[1480, 0, 40, 30]] * 3


@pytest.mark.parametrize("width", [1, 2, 3, 4, 7])
def test_flip_mirrors_half_of_the_images(width):
    pixels = make_noise(width, width)
    images = make_dataset([encode_image(pixels)] * 100).decode_images(width, flip=True, seed=0)
    [batch] = images.batch(100)
    is_original = (batch["image"] == pixels).all((1, 2, 3))
    assert (batch["image"][~is_original] == pixels[:, ::-1]).all()
    assert width == 1 or 35 < is_original.sum() < 65
