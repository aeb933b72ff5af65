"""The signature that identifies the pipeline of a state: one line of text for each stage.

The text is the same in every process. States store it, so its format must not change.
"""

import hashlib
import re
from functools import partial
from itertools import zip_longest
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from tfqueues._utils.stored_names import get_stored_name, is_package_module
from tfqueues.data._pipeline.blocks import ColumnarBlock
from tfqueues.data._pipeline.stage import Stage
from tfqueues.errors import InvalidArgumentError

# Data is identified by about this many rows, so that the cost does not grow with its size.
_SAMPLED_ROW_COUNT = 32
_MAX_DESCRIPTION_LENGTH = 200
# Replaces the bytecode digest of this package's functions, whose code changes between versions.
# It has the length of a digest, and matches any digest in a saved signature.
_PACKAGE_CODE_DIGEST = "tfqueues_api"


def get_pipeline_signature(pipeline: Stage) -> list[str]:
    """Return the description of each stage of `pipeline`, in `Stage.walk` order."""
    return [_describe_stage(stage) for stage in pipeline.walk()]


def check_pipeline_signature(saved: list[str], current: list[str]) -> None:
    """Raise `InvalidArgumentError` unless the `saved` signature matches the `current` one."""
    for saved_line, current_line in zip_longest(saved, current, fillvalue="no stage"):
        if saved_line == current_line:
            continue
        pattern = re.escape(current_line).replace(_PACKAGE_CODE_DIGEST, r"\w+")
        if not re.fullmatch(pattern, saved_line):
            raise InvalidArgumentError(
                f"Cannot load the state of another pipeline: the state has {saved_line}, but "
                f"this pipeline has {current_line}."
            )


def _describe_stage(stage: Stage) -> str:
    settings = [f"{name}={describe_value(value)}" for name, value in stage.get_settings().items()]
    if len(stage.inputs) > 1:
        settings.append(f"{len(stage.inputs)} inputs")
    return f"{stage.kind}({', '.join(settings)})"


def describe_value(value: Any) -> str:
    """Return text that identifies `value`. Long text is truncated, and ends with its digest."""
    text = _format_value(value)
    if len(text) <= _MAX_DESCRIPTION_LENGTH:
        return text
    digest = _compute_digest(text.encode(errors="backslashreplace"))
    return f"{text[: _MAX_DESCRIPTION_LENGTH // 2]}...#{digest}"


def _compute_digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def sample_rows(rows: Any) -> Any:
    """Return evenly spaced items of the sequence `rows`."""
    return rows[:: max(1, len(rows) // _SAMPLED_ROW_COUNT)]


def _format_value(value: Any) -> str:
    if isinstance(value, ColumnarBlock):
        return _format_value(value.arrays)
    if isinstance(value, np.ndarray):
        rows = sample_rows(np.atleast_1d(value))
        data = _format_value(rows.tolist()).encode() if value.dtype.hasobject else rows.tobytes()
        return f"{value.dtype}{list(value.shape)}#{_compute_digest(data)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, set | frozenset):
        return _format_value(sorted(map(_format_value, value)))
    if isinstance(value, dict):
        items = [f"{key!r}: {_format_value(item)}" for key, item in value.items()]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, partial):
        # Arguments of other types may be modified while the pipeline runs.
        immutable_types = int | float | str | bytes | FunctionType
        arguments = [*value.args, *value.keywords.values()]
        constants = [argument for argument in arguments if isinstance(argument, immutable_types)]
        return _format_value([value.func, *constants])
    if isinstance(value, CodeType):
        names_and_constants = _format_value([value.co_names, value.co_consts])
        return _compute_digest(value.co_code + names_and_constants.encode())
    if callable(value):
        return _format_callable(value)
    if isinstance(value, str | bytes):
        return repr(value)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _format_callable(fn: Any) -> str:
    name = getattr(fn, "__name__", type(fn).__name__)
    if not hasattr(fn, "__code__"):
        return name
    if is_package_module(getattr(fn, "__module__", None)):
        return f"{get_stored_name(fn)[1].rpartition('.')[2]}#{_PACKAGE_CODE_DIGEST}"
    return f"{name}#{_format_value(fn.__code__)}"
