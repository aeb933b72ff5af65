"""`decode_images` with `distribute`, with other sources of image files, and in a `Loader`."""

import io
import os
import signal
import tarfile

import numpy as np
import pytest

import tfqueues as tfq
from images.samples import encode_image, make_dataset, make_noise, write_classes, write_files
from tfqueues.data import read_image_directory
from tfqueues.data._images.files import Directory
from tfqueues.errors import DataLossError

FILES = [encode_image(make_noise(20, 24, seed), "JPEG") for seed in range(6)]
AUGMENTATION = {"size": 8, "crop": "random", "flip": True, "seed": 0}
# Where `distribute` is in the pipeline, and which other stages precede it.
PIPELINES = {
    "last": lambda files, decode, distribute: distribute(decode(files).batch(2)),
    "first": lambda files, decode, distribute: decode(distribute(files)).batch(1),
    "repeated": lambda files, decode, distribute: distribute(decode(files).repeat(2).batch(2)),
    "skipping errors": lambda files, decode, distribute: distribute(
        decode(files.repeat()).ignore_errors().batch(2)
    ),
}


def make_rank_iterator(directory, name, world_size, rank, **options):
    return iter(
        PIPELINES[name](
            read_image_directory(directory).shuffle(48, seed=0),
            lambda dataset: dataset.decode_images(**AUGMENTATION, **options),
            lambda dataset: dataset.distribute(world_size, rank),
        )
    )


def read_steps(iterators, step_count):
    """Return the labels and pixels of each batch, in the global order."""
    batches = [next(iterator) for _ in range(step_count) for iterator in iterators]
    return [(batch["label"].tolist(), batch["image"].tobytes()) for batch in batches]


@pytest.mark.parametrize("name", PIPELINES)
def test_augmented_batches_are_equal_after_resuming_on_other_world_size(tmp_path, name):
    write_classes(tmp_path, 48)
    if name == "skipping errors":
        write_files(tmp_path, {"003/corrupt.jpg": b""})
    expected = read_steps([make_rank_iterator(tmp_path, name, 1, 0, workers=0)], 24)
    ranks = [make_rank_iterator(tmp_path, name, 2, rank, workers=2) for rank in range(2)]
    assert read_steps(ranks, 3) == expected[:6]
    state = ranks[0].state_dict()
    resumed = [make_rank_iterator(tmp_path, name, 3, rank, cache_bytes=1e6) for rank in range(3)]
    for iterator in resumed:
        iterator.load_state_dict(state)
    assert read_steps(resumed, 6) == expected[6:]


@pytest.mark.parametrize("name", ["last", "first"])
def test_rank_reads_only_its_own_files(tmp_path, monkeypatch, name):
    read_labels, read_file = [], Directory.read_file

    def record_read(directory, file_name):
        read_labels.append(int(file_name[:3]))
        return read_file(directory, file_name)

    monkeypatch.setattr(Directory, "read_file", record_read)
    batches = list(make_rank_iterator(write_classes(tmp_path, 48), name, 3, 1))
    assert sorted(read_labels) == sorted(np.concatenate([batch["label"] for batch in batches]))
    assert len(read_labels) == 16


def assert_decodes_files_and_then_fails(dataset, field, message):
    images = iter(dataset.decode_images(**AUGMENTATION, field=field, cache_bytes=1e6).batch(6))
    [expected] = make_dataset(FILES).decode_images(**AUGMENTATION).batch(6)
    assert np.array_equal(next(images)[field], expected["image"])
    with pytest.raises(DataLossError, match=message):
        next(images)


def test_tar_members_are_decoded(tmp_path):
    with tarfile.open(tmp_path / "images.tar", "w") as archive:
        for index, data in enumerate([*FILES, b"corrupt"]):
            member = tarfile.TarInfo(f"sample{index}.jpg")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    samples = tfq.data.read_tar(tmp_path / "images.tar")
    assert_decodes_files_and_then_fails(samples, "jpg", r"images\.tar.*sample6")


@pytest.mark.parametrize("is_struct", [False, True])
def test_parquet_column_is_decoded(tmp_path, is_struct):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [
        {"image": {"bytes": data, "path": f"{index}.jpg"}}
        if is_struct
        else {"image": data, "path": f"{index}.jpg"}
        for index, data in enumerate([*FILES, b"corrupt"])
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "images.parquet")
    samples = tfq.data.read_parquet(tmp_path / "images.parquet")
    assert_decodes_files_and_then_fails(samples, "image", r"path='6\.jpg'")


def test_loader_yields_fresh_crops_in_each_epoch():
    batches = make_dataset(FILES).decode_images(**AUGMENTATION).batch(6)
    with tfq.Loader(make_dataset(FILES).decode_images(**AUGMENTATION), batch_size=6) as loader:
        epochs = [[batch["image"].tolist() for batch in loader] for _ in range(2)]
    assert epochs == [[batch["image"].tolist() for batch in batches] for _ in range(2)]
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("name", ["last", "first", "skipping errors"])
def test_worker_processes_resume_with_the_batches_of_threads(tmp_path, name):
    write_classes(tmp_path, 48)
    if name == "skipping errors":
        write_files(tmp_path, {"003/corrupt.jpg": b""})
    expected = read_steps([make_rank_iterator(tmp_path, name, 1, 0, workers=0)], 24)
    with make_rank_iterator(tmp_path, name, 1, 0, workers=1, processes=True) as iterator:
        batches = read_steps([iterator], 10)
        resumed = make_rank_iterator(tmp_path, name, 1, 0, workers=2)
        resumed.load_state_dict(iterator.state_dict())
    assert batches + read_steps([resumed], 14) == expected


def test_many_workers_are_processes_that_name_a_corrupt_file(tmp_path):
    write_files(tmp_path, {"a/0.jpg": FILES[0], "a/1.jpg": b"", "a/2.jpg": FILES[1]})
    with iter(read_image_directory(tmp_path).decode_images(8, workers=5)) as iterator:
        assert next(iterator)["image"].flags.owndata
        stage = iterator.statistics()[-1]
        assert (stage.workers, stage.in_processes) == (5, True)
        with pytest.raises(DataLossError, match=r"a/1\.jpg"):
            next(iterator)
        assert len(list(iterator)) == 1


def test_forked_workers_and_threads_exchange_states(tmp_path):
    write_files(write_classes(tmp_path, 48), {"020/corrupt.jpg": b""})

    def open_batches(state=None, **options):
        images = read_image_directory(tmp_path).decode_images(64, "random", seed=0, **options)
        iterator = iter(images.ignore_errors().batch(4))
        if state is not None:
            iterator.load_state_dict(state)
        return iterator

    expected, batches, state = read_steps([open_batches(workers=0)], 12), [], None
    for options in {"workers": 2}, {"workers": 6}, {"workers": 2, "processes": "fork"}, {}:
        with open_batches(state, **options) as iterator:
            batches += read_steps([iterator], 3)
            state = iterator.state_dict()
    assert batches == expected


def test_many_thumbnails_are_decoded_in_processes(tmp_path):
    files = read_image_directory(write_classes(tmp_path, 4))
    for epoch_count in 1, None:
        with iter(files.repeat(epoch_count).decode_images(8, workers=2).batch(4)) as iterator:
            assert next(iterator)["label"].tolist() == [0, 1, 2, 3]
            assert iterator.statistics()[-2].in_processes == (epoch_count is None)


def test_killed_worker_is_an_error_that_is_not_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(Directory, "read_file", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    files = read_image_directory(write_classes(tmp_path, 4))
    with pytest.raises(ChildProcessError, match="SIGKILL"):
        list(files.decode_images(8, workers=1, processes="fork").ignore_errors().batch(2))


def test_cache_rejects_worker_processes():
    with pytest.raises(tfq.errors.InvalidArgumentError, match="cache_bytes requires threads"):
        make_dataset(FILES).decode_images(8, processes=True, cache_bytes=1)
