"""Finding the encoded image in an element, and naming it in errors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfqueues.data._images.directory import FileLookup
from tfqueues.data._pipeline.stage import Stage
from tfqueues.errors import InvalidArgumentError

# The fields that name an image in WebDataset samples, in Hugging Face's structs, and in tables.
_NAME_KEYS = ("__url__", "__key__", "path", "file_name", "filename", "url")


def get_encoded_image(element: Any, key: str) -> bytes:
    """Return the bytes in `element[key]`, which may be Hugging Face's `{"bytes": ...}` struct."""
    if not isinstance(element, Mapping):
        raise InvalidArgumentError(
            f"decode_images expects a dict with the key {key!r}, got {type(element).__name__}."
        )
    if key not in element:
        raise InvalidArgumentError(
            f"The element has the keys {list(element)}, but not field={key!r}"
            f"{_format_names(element, key)}."
        )
    value = element[key]
    if isinstance(value, Mapping) and "bytes" in value:
        value = value["bytes"]
    if isinstance(value, np.ndarray) and (value.ndim, value.dtype) == (1, np.uint8):
        return value.tobytes()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    description = type(value).__name__
    if isinstance(value, np.ndarray):
        description = f"{value.dtype}{list(value.shape)}. Call decode_images once, before batch"
    raise InvalidArgumentError(
        f"Expected the bytes of an image file in field={key!r}"
        f"{_format_names(element, key)}, got {description}."
    )


def describe_image(element: Mapping[Any, Any], key: str, pipeline: Stage | None) -> str:
    """Return the name of the image in `element[key]`, which `pipeline` yielded."""
    data = get_encoded_image(element, key)
    for stage in () if pipeline is None else pipeline.walk():
        if isinstance(stage, FileLookup) and (paths := stage.files.find_paths(data)):
            return " or ".join(map(repr, paths))
    return f"the image in field={key!r}{_format_names(element, key)}"


def _format_names(element: Mapping[Any, Any], key: str) -> str:
    """Return the fields that identify `element` in parentheses, or an empty string."""
    struct = element.get(key)
    fields = {**element, **struct} if isinstance(struct, Mapping) else element
    names = [f"{name}={fields[name]!r}" for name in _NAME_KEYS if isinstance(fields.get(name), str)]
    return f" ({', '.join(names)})" if names else ""
