"""`read_image_directory`."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from tfqueues.data._dataset import Dataset
from tfqueues.data._images.directory import ImageDirectory
from tfqueues.data._images.files import IMAGE_EXTENSIONS, Directory, ImageFiles
from tfqueues.errors import InvalidArgumentError, NotFoundError
from tfqueues.records._files import Path, StorageOptions

_MAX_REPORTED_CLASS_COUNT = 10


class ImageDirectoryDataset(Dataset):
    """The dataset that `read_image_directory` returns.

    Args:
        stage: The source stage.
        classes: The name of each label.

    Attributes:
        classes: The name of each label.
    """

    def __init__(self, stage: ImageDirectory, classes: Sequence[str]) -> None:
        super().__init__(stage)
        self.classes = list(classes)


def read_image_directory(
    path: Path,
    *,
    classes: Iterable[str] | None = None,
    allow_empty: bool = False,
    storage_options: StorageOptions = None,
) -> ImageDirectoryDataset:
    """Return a dataset of the images in a directory that has one subdirectory for each class.

    The files are listed now, and have the order and labels of torchvision's `ImageFolder`. Hidden
    files and directories are ignored. A later `shuffle` mixes all files, for any `buffer_size`
    above 1. A file that `shard`, `distribute`, `take` or `skip` drops directly is not read.

    Args:
        path: The path or fsspec URL of the directory.
        classes: The subdirectories to read, in label order. None means all, in sorted order.
        allow_empty: Whether a class may have no images, or no directory.
        storage_options: Keyword arguments for the fsspec file system.

    Returns:
        A `Dataset` of dicts with the file's bytes as "image" and an integer "label". Its attribute
        `classes` lists the name of each label.

    Raises:
        NotFoundError: `path` does not exist or has no images in subdirectories, or a class has no
            images and `allow_empty` is false.
        PermissionDeniedError: A directory cannot be listed.
        InvalidArgumentError: `classes` is a string, is empty or contains a name twice.
    """
    directory = Directory(os.fsdecode(path), storage_options)
    subdirectories, _ = directory.list_entries("")
    if not subdirectories:
        raise NotFoundError(
            f"{directory.path!r} has no subdirectories. Expected one for each class, as in "
            f"{directory.get_path('cat/1.jpg')!r}."
        )
    class_names = subdirectories if classes is None else list(classes)
    if isinstance(classes, str) or not 0 < len(class_names) == len(set(class_names)):
        raise InvalidArgumentError(
            f"classes must be a nonempty list of distinct names, got {classes!r}."
        )
    existing_names = set(subdirectories)
    images = {
        name: directory.find_images(name) if name in existing_names else [] for name in class_names
    }
    empty_classes = [name for name in class_names if not images[name]]
    has_images = len(empty_classes) < len(class_names)
    if empty_classes and not (allow_empty and has_images):
        raise NotFoundError(
            f"{len(empty_classes)} of the {len(class_names)} classes in {directory.path!r} have no "
            f"images: {empty_classes[:_MAX_REPORTED_CLASS_COUNT]}. The image extensions are "
            f"{', '.join(IMAGE_EXTENSIONS)}."
            + (" Pass allow_empty=True to keep their labels." if has_images else "")
        )
    files = ImageFiles(directory, [name for names in images.values() for name in names])
    labels = np.repeat(np.arange(len(images), dtype=np.int64), list(map(len, images.values())))
    return ImageDirectoryDataset(ImageDirectory(files, labels), class_names)
