"""`save` and `load`. A checkpoint file is an archive of one nested structure."""

from typing import Any

from tfqueues.checkpoints._archive import ArchiveFormat, FilePath, create_archive, open_archive
from tfqueues.checkpoints._decoding import read_trees
from tfqueues.checkpoints._encoding import TreeWriter
from tfqueues.checkpoints._file_writer import BackgroundFileWriter

CHECKPOINT_FORMAT = ArchiveFormat("tfqueues checkpoint", version=1)


def save(path: FilePath, state: Any) -> None:
    """Write `state` to a checkpoint file, atomically.

    An existing file is replaced only after the new file is complete and on disk.

    Args:
        path: The local path of the file. Its directory must exist.
        state: A nested structure of dicts, lists, tuples and dataclasses. Its leaves are None,
            bools, ints, floats, strings, bytes, NumPy scalars, arrays or tensors, and its dict keys
            are strings or ints.

    Raises:
        InvalidArgumentError: If `path` is not a regular file, or if `state` contains an unsupported
            value, a cycle or more than 100 levels. The message has the key path.
        NotFoundError: If the directory of `path` does not exist.
        OSError: If writing fails.
    """
    with create_archive(path, CHECKPOINT_FORMAT, BackgroundFileWriter) as archive:
        tree_writer = TreeWriter(archive, "state")
        tree_writer.add(state, "state")
        tree_writer.finish()


def load(path: FilePath) -> Any:
    """Read a checkpoint file. Every checksum is verified, and nothing is unpickled.

    Args:
        path: The local path of a file that `save` wrote.

    Returns:
        The saved state. PyTorch tensors are restored as CPU tensors if PyTorch is installed, and
        all other tensors as NumPy arrays.

    Raises:
        NotFoundError: If `path` does not exist. The error is also a `FileNotFoundError`.
        DataLossError: If the file is corrupt, truncated or not a tfqueues file.
        InvalidArgumentError: If `path` is not a regular file, or has another tfqueues format.
        UnimplementedError: If the file has a newer format version.
        FailedPreconditionError: If a stored dtype requires `ml_dtypes`, which is missing or too
            old.
    """
    with open_archive(path, CHECKPOINT_FORMAT) as archive:
        return read_trees(archive, "state")[0]
