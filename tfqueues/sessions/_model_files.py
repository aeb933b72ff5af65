"""Validation of model paths, and translation of the errors from loading a model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tfqueues.errors import DataLossError, InvalidArgumentError, NotFoundError

SAVED_MODEL_FILE_NAMES = ("saved_model.pb", "saved_model.pbtxt")
_ENGINE_NAMES_BY_SUFFIX = {
    ".onnx": "onnxruntime",
    ".ort": "onnxruntime",
    ".pb": "tensorflow",
    ".pbtxt": "tensorflow",
}


def as_model_path(step: Any) -> Path | None:
    """Return `step` as an existing path, or None if `step` is not a string or a path."""
    if not isinstance(step, str | os.PathLike):
        return None
    path = Path(step).expanduser()
    if not path.exists():
        raise NotFoundError(f"The model {path} does not exist.")
    if path.is_file() and path.stat().st_size == 0:
        raise DataLossError(f"The model {path} is an empty file.")
    return path


def detect_path_engine(path: Path) -> str:
    """Return the name of the engine that loads the model at `path`."""
    name = "tensorflow" if path.is_dir() else _ENGINE_NAMES_BY_SUFFIX.get(path.suffix.lower())
    if name is None:
        raise InvalidArgumentError(
            f"The model {path} is not a SavedModel directory, and its name ends in none of "
            f"{', '.join(_ENGINE_NAMES_BY_SUFFIX)}. Pass engine= if it has one of those formats."
        )
    return name


@contextmanager
def translate_load_errors(path: Path, format_name: str) -> Iterator[None]:
    """Raise `DataLossError` for the engines' errors, which vary in type and rarely name `path`."""
    try:
        yield
    except (PermissionError, MemoryError):
        raise
    except Exception as error:
        raise DataLossError(
            f"The model {path} could not be loaded as {format_name}: {error}"
        ) from error
