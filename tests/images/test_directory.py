"""`read_image_directory` lists, labels and reads files."""

import http.server
import shutil
import threading
import zipfile
from functools import partial

import pytest
from support.datasets import check_resumes

from images.samples import write_classes, write_files
from tfqueues.data import read_image_directory
from tfqueues.errors import InvalidArgumentError, NotFoundError


def write_names(directory, *names):
    """Write files that contain their own names."""
    return write_files(directory, {name: name.encode() for name in names})


def list_samples(dataset):
    return [(element["image"].decode(), element["label"]) for element in dataset]


def test_order_and_labels_match_torchvision(tmp_path):
    expected = [
        ("10/a.png", 0),
        ("9/a.webp", 1),
        ("Zebra/a.JPEG", 2),
        ("ant/10.jpg", 3),
        ("ant/9.jpg", 3),
        ("ant/z.jpg", 3),
        ("ant/b/a.jpg", 3),
        ("ant/b-c/a.jpg", 3),
        ("ant/b/c.jpg/a.jpg", 3),
        ("é [1]*/a.Tif", 4),
    ]
    ignored = ["top.jpg", "ant/notes.txt", "ant/Thumbs.db", "ant/._9.jpg", "ant/.cache/a.jpg"]
    write_names(tmp_path, *dict(expected), *ignored, ".git/a.jpg", "__MACOSX/ant/._9.jpg")
    dataset = read_image_directory(tmp_path)
    assert list_samples(dataset) == expected
    assert (len(dataset), dataset.classes) == (10, ["10", "9", "Zebra", "ant", "é [1]*"])
    first = next(iter(dataset))
    assert {key: type(value) for key, value in first.items()} == {"image": bytes, "label": int}


def test_symbolic_links_are_followed_except_in_cycles(tmp_path):
    write_names(tmp_path, "root/a/1.jpg", "other/2.jpg")
    (tmp_path / "root/b").symlink_to(tmp_path / "other")
    (tmp_path / "root/a/3.jpg").symlink_to(tmp_path / "other/2.jpg")
    for name, target in {"itself": "root/a", "root": "root", "parent": ""}.items():
        (tmp_path / "root/a" / name).symlink_to(tmp_path / target)
    expected = [("root/a/1.jpg", 0), ("other/2.jpg", 0), ("other/2.jpg", 1)]
    assert list_samples(read_image_directory(tmp_path / "root")) == expected


def test_missing_file_raises_error_at_its_position(tmp_path):
    write_names(tmp_path, "a/1.jpg", "a/3.jpg")
    (tmp_path / "a/2.jpg").symlink_to(tmp_path / "missing")
    elements = iter(read_image_directory(tmp_path).batch(3))
    with pytest.raises(NotFoundError, match=r"a/2\.jpg"):
        next(elements)
    assert next(elements)["image"].tolist() == [b"a/1.jpg", b"a/3.jpg"]


def test_empty_class_is_rejected_unless_allowed(tmp_path):
    write_names(tmp_path, "a/1.jpg", "b/notes.txt", "c/1.jpg")
    with pytest.raises(NotFoundError, match=r"no images: \['b'\].*allow_empty=True"):
        read_image_directory(tmp_path)
    dataset = read_image_directory(tmp_path, allow_empty=True)
    assert list_samples(dataset) == [("a/1.jpg", 0), ("c/1.jpg", 2)]


def test_classes_select_directories_and_labels(tmp_path):
    write_names(tmp_path, "a/1.jpg", "b/1.jpg", "c/1.jpg")
    dataset = read_image_directory(tmp_path, classes=["c", "x", "a"], allow_empty=True)
    assert list_samples(dataset) == [("c/1.jpg", 0), ("a/1.jpg", 2)]
    with pytest.raises(NotFoundError, match=r"\['x'\]"):
        read_image_directory(tmp_path, classes=["c", "x"])
    for classes in "abc", [], ["a", "a"]:
        with pytest.raises(InvalidArgumentError, match="distinct names"):
            read_image_directory(tmp_path, classes=classes)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "no such file"),
        ("flat/1.jpg", "no such file"),
        ("flat", "no subdirectories"),
        ("text", "1 of the 1 classes"),
    ],
)
def test_directory_without_classes_of_images_is_rejected(tmp_path, name, message):
    write_names(tmp_path, "flat/1.jpg", "text/a/1.txt")
    with pytest.raises(NotFoundError, match=message):
        read_image_directory(tmp_path / name, allow_empty=True)


def test_relative_path_is_resolved_at_the_call(tmp_path, monkeypatch):
    monkeypatch.chdir(write_names(tmp_path, "root/a/1.jpg"))
    dataset = read_image_directory("root/")
    monkeypatch.chdir(tmp_path / "root")
    assert list_samples(dataset) == [("root/a/1.jpg", 0)]


def test_urls_give_the_same_elements(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    names = ["a/1.jpg", "a/deep/2.jpg", "b/1.jpg", "b/._1.jpg"]
    expected = list_samples(read_image_directory(write_names(tmp_path / "train", *names)))
    memory = fsspec.filesystem("memory")
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for name in names:
            archive.writestr(f"train/{name}", name)
            memory.pipe(f"/{tmp_path.name}/{name}", name.encode())
    try:
        for url in (
            f"file://{tmp_path}/train",
            f"memory://{tmp_path.name}/",
            f"zip://train::{tmp_path}/images.zip",
        ):
            dataset = read_image_directory(url)
            assert list_samples(dataset) == expected
            assert list_samples(dataset.deserialize(dataset.serialize())) == expected
            with fsspec.open(dataset.stage.list_input_files()[1]) as file:
                assert file.read() == b"a/deep/2.jpg"
    finally:
        memory.rm(f"/{tmp_path.name}", recursive=True)


def test_http_directory_has_the_labels_of_the_local_one(tmp_path):
    pytest.importorskip("aiohttp")
    names = ["golden retriever/1 (2).jpg", "golden/100%20.jpg", "z/#1.jpg", "é/a b/1.jpg"]
    expected = read_image_directory(write_names(tmp_path, *names))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            dataset = read_image_directory(f"http://127.0.0.1:{server.server_port}/")
            assert dataset.classes == expected.classes
            assert list_samples(dataset) == list_samples(expected)
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda files: files,
        lambda files: files.repeat().shard(2, 0),
        lambda files: files.decode_images(2).shard(2, 0),
        lambda files: files.filter(bool).decode_images(2).ignore_errors().map(dict).prefetch(1),
    ],
)
def test_small_shuffle_buffer_mixes_all_classes(tmp_path, prepare):
    files = read_image_directory(write_classes(tmp_path, 100))
    assert max(element["label"] for element in prepare(files).shuffle(4, seed=0).take(10)) > 60


@pytest.mark.parametrize("method", ["shard", "auto_shard"])
@pytest.mark.parametrize("seed", [0, None])
def test_shard_reads_only_its_own_files(tmp_path, method, seed):
    files = read_image_directory(write_names(tmp_path, *(f"{n}/1.jpg" for n in range(9))))
    shuffled = files.shuffle(9, seed, reshuffle_each_iteration=False)
    shards = [getattr(shuffled, method)(2, index) for index in range(2)]
    first, second = map(list_samples, shards)
    assert sorted(first + second) == list_samples(files)
    for name, _ in second:
        (tmp_path / name).unlink()
    assert list_samples(shards[0]) == first


def test_shard_after_decoding_reads_only_its_own_files(tmp_path):
    write_files(write_classes(tmp_path, 9), {"004/image.jpg": b"corrupt"})
    files = read_image_directory(tmp_path).shuffle(9, seed=0)
    images = files.decode_images(2, "random").ignore_errors().map(dict).prefetch(1)
    shards = [iter(images.shard(3, index)) for index in range(3)]
    labels = [element["label"] for shard in shards for element in shard]
    assert sorted(labels) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert sum(shard.ignored_errors for shard in shards) == 1


def test_iteration_resumes_at_every_position(tmp_path):
    write_names(tmp_path, *(f"{n % 2}/{n}.jpg" for n in range(5)))
    outcomes = check_resumes(lambda: read_image_directory(tmp_path).shuffle(5, seed=0).repeat(2))
    assert len(outcomes) == 10


def test_state_is_valid_for_a_copy_and_invalid_for_other_files(tmp_path):
    original = write_names(tmp_path / "original", "a/1.jpg", "a/2.jpg")
    elements = iter(read_image_directory(original))
    next(elements)
    state = elements.state_dict()
    copy = shutil.copytree(original, tmp_path / "copy", copy_function=shutil.copyfile)
    resumed = iter(read_image_directory(copy))
    resumed.load_state_dict(state)
    assert list_samples(resumed) == [("a/2.jpg", 0)]
    (copy / "a/1.jpg").rename(copy / "a/3.jpg")
    (original / "a/1.jpg").write_bytes(b"longer content")
    for directory in original, copy:
        with pytest.raises(InvalidArgumentError, match="another pipeline"):
            iter(read_image_directory(directory)).load_state_dict(state)


def test_snapshot_is_rewritten_after_a_file_changes(tmp_path):
    def read_images():
        images = read_image_directory(tmp_path / "root").decode_images(4, cache_bytes=1e6)
        return [element["image"].tolist() for element in images.snapshot(tmp_path / "snapshot")]

    write_classes(tmp_path / "root", 2)
    first, second = read_images()
    assert read_images() == [first, second]
    shutil.copyfile(tmp_path / "root/000/image.jpg", tmp_path / "root/001/image.jpg")
    assert read_images() == [first, first]
