"""`decode_images` as a stage: seeds, batches, errors, resuming and the cache."""

import gc
import tracemalloc

import numpy as np
import pytest
from support.datasets import check_resumes, collect_outcomes, to_comparable
from support.scripts import run_in_forked_process

import tfqueues as tfq
from images.samples import encode_image, make_dataset, make_noise, write_classes, write_files
from tfqueues.data import Dataset, read_image_directory
from tfqueues.errors import DataLossError, InvalidArgumentError, NotFoundError

JPEG = encode_image(make_noise(40, 48), "JPEG")


@pytest.fixture
def files(tmp_path):
    return read_image_directory(write_classes(tmp_path, 11))


@pytest.fixture
def decoded_files(monkeypatch):
    """The list of the JPEG data that has been decoded."""
    import simplejpeg

    files, decode_jpeg = [], simplejpeg.decode_jpeg

    def record_call(data, *args, **kwargs):
        files.append(data)
        return decode_jpeg(data, *args, **kwargs)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", record_call)
    return files


def augment(dataset, size=4, seed=0, **options):
    return dataset.decode_images(size, "random", flip=True, seed=seed, **options)


def list_images(dataset):
    return [element["image"].tobytes() for element in dataset]


@pytest.mark.parametrize("workers", [0, 1, 3, "auto", None])
@pytest.mark.parametrize("batch_size", [1, 4, 50, 2**40])
def test_output_is_independent_of_workers_and_fusion(files, workers, batch_size):
    # The two calls of `map` prevent fusion with the source and with `batch`.
    unfused = augment(files.repeat(3).map(dict), workers=0).map(dict).batch(batch_size)
    batches = augment(files.repeat(3), workers=workers).batch(batch_size)
    assert to_comparable(list(batches)) == to_comparable(list(unfused))


def test_each_element_epoch_seed_and_shard_has_different_crops():
    copies = make_dataset([JPEG] * 6)
    images = augment(copies, size=8)
    outputs = [
        *list_images(images),
        *list_images(images),
        *list_images(augment(copies, 8, seed=1).repeat(2)),
        *list_images(augment(copies.repeat(2), 8, seed=2)),
        *list_images(augment(copies, 8, seed=None)),
        *list_images(augment(copies.shard(2, 0), 8, seed=3)),
        *list_images(augment(copies.shard(2, 1), 8, seed=3)),
    ]
    assert len(set(outputs)) == len(outputs) == 48


def test_equal_seeds_crop_two_fields_alike():
    pairs = Dataset.from_list([{"left": JPEG, "right": JPEG}] * 4)
    [batch] = augment(augment(pairs, field="left"), field="right").batch(4)
    assert np.array_equal(batch["left"], batch["right"])


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_write_into_the_batch(files, workers):
    from tfqueues.sessions._transfer.host_arrays import find_memory_block

    images = augment(files.repeat(8), workers=workers).ignore_errors()
    for batch in images.batch(8):
        assert batch["image"].flags.c_contiguous
        assert batch["image"].flags.writeable
        assert find_memory_block(batch["image"]) is not None
        assert batch["image"].base.shape == (8 * 4 * 4 * 3,)


def test_other_fields_are_batched_as_usual():
    elements = [{"name": "a", "image": JPEG, "box": [1, 2.5], "tags": {"id": n}} for n in range(4)]
    images = Dataset.from_list(elements).decode_images(4)
    assert to_comparable(list(images.batch(2))) == to_comparable(list(images.map(dict).batch(2)))
    ragged = Dataset.from_list([{"image": JPEG, "box": [0] * n} for n in (1, 2)]).decode_images(4)
    with pytest.raises(InvalidArgumentError, match="batch"):
        list(ragged.batch(2))
    assert next(iter(ragged.padded_batch(2)))["box"].shape == (2, 2)


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_iteration_resumes_with_other_workers_and_cache(tmp_path, batch_size):
    write_files(write_classes(tmp_path, 7), {"002/corrupt.jpg": JPEG[:-200]})

    def make_images(**options):
        files = read_image_directory(tmp_path).shuffle(8, seed=0)
        images = augment(files.repeat(2), **options)
        return images.batch(batch_size) if batch_size else images

    outcomes = check_resumes(
        lambda: make_images(workers=2),
        lambda: make_images(workers=0),
        lambda: make_images(workers=3, cache_bytes=1e6),
    )
    assert len(outcomes) == 2 + (5 if batch_size == 3 else 14)


def test_state_of_other_crop_is_rejected(files):
    state = iter(augment(files)).state_dict()
    with pytest.raises(InvalidArgumentError, match="another pipeline"):
        iter(augment(files, scale=(0.5, 1))).load_state_dict(state)


@pytest.mark.parametrize(
    "prepare",
    [lambda files: files, lambda files: files.filter(bool).repeat(1).shuffle(4).prefetch(2)],
    ids=["directly", "after other stages"],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_corrupt_file_is_named_and_can_be_skipped(tmp_path, prepare, workers):
    write_files(write_classes(tmp_path, 8), {"002/truncated.jpg": JPEG[:-200]})
    images = prepare(read_image_directory(tmp_path)).decode_images(4, workers=workers)
    with pytest.raises(DataLossError, match=r"002/truncated\.jpg': the JPEG data is truncated"):
        list(images.batch(4))
    batches = iter(images.ignore_errors().batch(4))
    assert sorted(np.stack([batch["label"] for batch in batches]).flat) == list(range(8))
    assert batches.ignored_errors == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_errors_do_not_change_the_other_images(workers):
    def fail_on_label_5(element):
        return element if element["label"] != 5 else 1 / 0

    valid = make_dataset([JPEG] * 12)
    invalid = make_dataset([JPEG, b"", *[JPEG] * 10]).map(fail_on_label_5)
    expected = list_images(augment(valid))
    del expected[5], expected[1]
    assert (
        list_images(augment(invalid, workers=workers).ignore_errors().batch(4).unbatch())
        == expected
    )


def test_deleted_file_is_named(files, tmp_path):
    (tmp_path / "003/image.jpg").unlink()
    with pytest.raises(NotFoundError, match=r"003/image\.jpg"):
        list(files.decode_images(4, cache_bytes=1e6))


@pytest.mark.parametrize(
    "value",
    [
        bytearray(JPEG),
        memoryview(JPEG),
        np.frombuffer(JPEG, np.uint8),
        {"bytes": JPEG, "path": None},
    ],
    ids=type,
)
def test_field_may_have_other_binary_types(value):
    images = Dataset.range(1).map(lambda _: {"image": value}).decode_images(4)
    assert list_images(images) == list_images(make_dataset([JPEG]).decode_images(4))


@pytest.mark.parametrize(
    ("element", "error_type", "message"),
    [
        ({"image": {"bytes": b"?", "path": "a.jpg"}}, DataLossError, r"\(path='a\.jpg'\)"),
        ({"image": b"?", "__key__": "7", "__url__": "a.tar"}, DataLossError, r"a\.tar.*'7'"),
        ({"image": {"bytes": None, "path": "a.jpg"}}, InvalidArgumentError, r"a\.jpg.*NoneType"),
        ({"jpg": JPEG}, InvalidArgumentError, r"keys \['jpg'\], but not field='image'"),
        ({"image": np.array([JPEG], object)}, InvalidArgumentError, "before batch"),
        ((JPEG, 1), InvalidArgumentError, "expects a dict .* got tuple"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_identifies_element(element, error_type, message):
    with pytest.raises(error_type, match=message) as caught:
        list(Dataset.from_list([element]).decode_images(4))
    assert caught.value.__notes__ == ["in dataset stage 'decode_images', element 0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be at least 1"),
        ({"size": (4, 4, 3)}, r"\(height, width\)"),
        ({"size": 10**6}, "size must be at most"),
        ({"crop": "centre"}, "crop must be"),
        ({"resize": 3}, "resize must be at least 4"),
        ({"scale": (0.5, 1)}, "require crop='random'"),
        ({"crop": "random", "resize": 8}, "requires crop='center'"),
        ({"crop": "random", "scale": (1, 0.5)}, "scale must be"),
        ({"crop": "random", "ratio": 1}, "ratio must be"),
        ({"cache_bytes": -1}, "cache_bytes must be at least 0"),
        ({"workers": -2}, "workers must be at least 0"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make_dataset([JPEG]).decode_images(**{"size": 4, **options})


def test_statistics_count_images(files):
    batches = iter(files.decode_images(4, workers=2).batch(4))
    list(batches)
    statistics = {stage.name: stage for stage in batches.statistics()}
    assert statistics["read_image_directory"].elements == statistics["decode_images"].elements == 11
    assert statistics["decode_images"].workers == 2


def test_unreceived_images_return_to_their_queue():
    queue = tfq.FIFOQueue(20, ["string", "int64"], [(), ()], names=["image", "label"])
    for label in range(20):
        queue.enqueue({"image": JPEG, "label": label})
    with iter(Dataset.from_queue(queue).decode_images(4, workers=2).batch(4)) as batches:
        assert next(batches)["label"].tolist() == [0, 1, 2, 3]
    assert queue.dequeue_many(16, timeout=10)["label"].tolist() == list(range(4, 20))


@pytest.mark.parametrize("cache_bytes", [1, 20_000, 1e8])
@pytest.mark.parametrize("reads_bytes", [False, True])
def test_cache_does_not_change_output(tmp_path, cache_bytes, reads_bytes):
    # The crops of these files use every decoding scale.
    write_classes(tmp_path, 4, 67, 91)
    write_files(tmp_path, {"000/png.jpg": encode_image(make_noise(9, 30)), "000/empty.jpg": b""})

    def run_epochs(**options):
        files = read_image_directory(tmp_path).shuffle(6, seed=0)
        images = augment(files.map(dict) if reads_bytes else files, (6, 16), **options).batch(4)
        return [collect_outcomes(iter(images)) for _ in range(8)]

    assert run_epochs(cache_bytes=cache_bytes) == run_epochs()


@pytest.mark.parametrize("reads_bytes", [False, True])
def test_later_epochs_decode_nothing(files, decoded_files, reads_bytes):
    shuffled = files.shuffle(11)
    images = augment(shuffled.map(dict) if reads_bytes else shuffled, 16, cache_bytes=1e6)
    assert len({*list_images(images), *list_images(images.repeat(2))}) > 30
    assert len(decoded_files) == 11


def test_cache_detects_modified_file(files, tmp_path):
    images = files.decode_images(4, cache_bytes=1e6)
    before = list_images(images)
    (tmp_path / "000/image.jpg").write_bytes(JPEG)
    assert before != list_images(images) == list_images(files.decode_images(4))


@pytest.mark.parametrize("length", [1, 64])
@run_in_forked_process
def test_cache_memory_stays_within_bound(decoded_files, length):
    data = encode_image(make_noise(length, length), "JPEG")
    files = make_dataset([data + b"%d" % index for index in range(150)])
    list(files.take(1).decode_images(64))
    images = files.decode_images(64, workers=2, cache_bytes=200_000)
    tracemalloc.start()
    try:
        for _ in images:
            pass
        decoded_files.clear()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 200_000 + 20_000
    finally:
        tracemalloc.stop()
    list(images)
    assert 0 < len(decoded_files) < 150


def test_serialized_dataset_omits_cached_images(files):
    images = files.decode_images(16, cache_bytes=1e6)
    size = len(images.serialize())
    assert list_images(images) == list_images(Dataset.deserialize(images.serialize()))
    assert len(images.serialize()) == size


def test_worker_count_is_tuned_by_default_only_for_thumbnails():
    files = make_dataset([b""])
    assert files.decode_images(32).stage.is_auto
    assert not files.decode_images(32, workers=2).stage.is_auto
    assert not files.decode_images((32, 224)).stage.is_auto
