"""The fingerprint: a digest of the stages, code, values and files that determine an output.

In ambiguous cases two pipelines get different fingerprints, which only costs a rewrite. Changing
what is hashed invalidates existing snapshots.
"""

import copyreg
import functools
import hashlib
import io
import logging
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from dataclasses import fields
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from tfqueues._specs.conversion import Array, as_host_array
from tfqueues._utils.code_references import (
    get_closure_values,
    get_distribution_versions,
    get_imported_modules,
    get_module_version,
    get_referenced_values,
    is_library,
)
from tfqueues._utils.stored_names import (
    get_stored_code,
    get_stored_name,
    is_package_module,
    to_stored_attributes,
)
from tfqueues.checkpoints._archive import iter_array_chunks
from tfqueues.checkpoints._encoding import is_library_tensor
from tfqueues.data._pipeline.context import SeedState
from tfqueues.data._pipeline.sentinels import REQUIRED
from tfqueues.data._pipeline.stage import Stage
from tfqueues.data._transforms.cache import CacheStorage
from tfqueues.data._transforms.snapshot.file_stamps import (
    PathStringScanner,
    compute_stamp,
    get_http_validator,
    is_http_url,
)
from tfqueues.data._transforms.snapshot.path_templates import PathTemplates
from tfqueues.errors import FailedPreconditionError
from tfqueues.resources import QueueBase

_STATELESS_TYPES = (
    type(threading.Lock()),
    type(threading.RLock()),
    logging.Logger,
    GetSetDescriptorType,
    MemberDescriptorType,
)
# The attributes that Python and its decorators add to a class for their own use.
_IGNORED_CLASS_ATTRIBUTES = {
    "__annotate_func__",
    "__annotations__",
    "__annotations_cache__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "__doc__",
    "__firstlineno__",
    "__module__",
    "__orig_bases__",
    "__parameters__",
    "__slotnames__",
    "_abc_impl",
}


class Fingerprint(NamedTuple):
    values_digest: str
    files_digest: str
    versions: tuple[str, ...]
    """The versions of distributions and HTTP resources, which the summary stores beside `name`."""
    patterns: tuple[str, ...]
    """Glob patterns for the paths that the pipeline's functions may build."""

    @property
    def name(self) -> str:
        return hashlib.sha256((self.values_digest + self.files_digest).encode()).hexdigest()[:32]


def compute_fingerprint(pipeline: Stage, key: str | None) -> Fingerprint:
    """Return the fingerprint of `pipeline`. With a `key`, uninspectable values are ignored."""
    hasher = _PipelineHasher(has_user_key=key is not None)
    hasher.write_literals("key", key)
    try:
        hasher.add_value(pipeline)
    except RecursionError:
        raise FailedPreconditionError(
            "The pipeline refers to objects that are nested too deeply to detect changes in them."
        ) from None
    versions = hasher.http_versions | {
        f"{package} {version}"
        for package in {name.partition(".")[0] for name in hasher.module_names if name}
        for version in get_distribution_versions(package)
    }
    return Fingerprint(
        hasher.digest.hexdigest(),
        hasher.files_digest.hexdigest(),
        tuple(sorted(versions)),
        tuple(hasher.templates.get_patterns()),
    )


class _PipelineHasher:
    """Hashes a graph of objects, and separately the stamps of the files that they name."""

    def __init__(self, has_user_key: bool) -> None:
        self.digest, self.files_digest = hashlib.sha256(), hashlib.sha256()
        self.module_names: set[str | None] = set()
        self.http_versions: set[str] = set()
        self.templates = PathTemplates()
        self._has_user_key = has_user_key
        self._path_scanner = PathStringScanner(searches_directories=not has_user_key)
        self._location: list[str] = []
        # Maps an id to its visit index and its object, which is kept so that the id is not reused.
        self._visited: dict[int, tuple[int, Any]] = {}

    def write_literals(self, *parts: Any) -> None:
        self.digest.update(ascii(parts).encode())

    def add_value(self, value: Any) -> None:
        cls = type(value)
        if cls is str or cls is bytes:
            data = value if cls is bytes else value.encode(errors="surrogatepass")
            self.digest.update(b"%d%c%b" % (len(data), cls is str, data))
            for file_stamp in self._path_scanner.iter_stamps(value):
                self.files_digest.update(ascii(file_stamp).encode())
            if cls is str:
                self.templates.add_string(value)
        elif cls is int:
            self.write_literals(hex(value))
        elif cls in (type(None), bool, float, complex, range, type(...)):
            self.write_literals(value)
        elif cls is tuple:
            self._add_sequence("tuple", value)
        elif cls is set or cls is frozenset:
            self._add_set(value)
        elif isinstance(value, np.dtype):
            self.write_literals(value)
        elif isinstance(value, np.generic):
            self._add_array(np.asarray(value), "scalar")
        elif cls is CodeType:
            self._add_code(value)
        elif id(value) in self._visited:
            self.write_literals("again", self._visited[id(value)][0])
        else:
            self._visited[id(value)] = len(self._visited), value
            self._add_object(value)

    def _add_sequence(self, tag: str, values: Iterable[Any]) -> None:
        self.write_literals(tag)
        for value in values:
            self.add_value(value)
        self.write_literals()

    def _add_named_values(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self.write_literals(name)
            self._location.append(name)
            self.add_value(value)
            self._location.pop()
        self.write_literals()

    def _add_set(self, items: Iterable[Any]) -> None:
        """Add `items` in sorted order, because the order of a set differs between processes."""

        def compute_digest(item: Any) -> bytes:
            hasher = _PipelineHasher(self._has_user_key)
            hasher._visited, hasher._location = dict(self._visited), self._location
            hasher.add_value(item)
            return hasher.digest.digest()

        strings = sorted(item for item in items if type(item) is str)
        numbers = sorted(item for item in items if type(item) is int)
        others = sorted(
            (item for item in items if type(item) not in (str, int)), key=compute_digest
        )
        self._add_sequence("set", [*strings, *numbers, *others])

    def _add_object(self, value: Any) -> None:
        cls = type(value)
        if cls is list:
            self._add_sequence("list", value)
        elif cls is dict or cls is MappingProxyType:
            self._add_sequence("dict", list(value.items()))
        elif cls is np.ndarray or cls is np.memmap:
            self._add_array(value, "array")
        elif isinstance(value, Stage):
            self._add_stage(value)
        elif cls is CacheStorage:
            self.add_value(value.blocks)
        elif cls is SeedState:
            self.write_literals(value)
        elif cls is FunctionType:
            self._add_function(value)
        elif cls is MethodType:
            self._add_sequence("method", (value.__func__, value.__self__))
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, ModuleType):
            self._add_module(value)
        elif isinstance(value, os.PathLike) and is_library(cls.__module__):
            self._add_sequence("path", [os.fspath(value)])
        elif is_library_tensor(value):
            self._add_tensor(value)
        elif cls is property:
            self.add_value(value.fget)
        elif cls is functools.cached_property:
            self.add_value(value.func)
        elif cls is weakref.ref:
            self.add_value(value())
        elif isinstance(value, _STATELESS_TYPES) or _is_output_stream(value):
            self.write_literals("no data")
        elif value is REQUIRED:  # Stored fingerprints hash this sentinel as a plain object.
            self._add_reduced(object())
        else:
            self._add_reduced(value)

    def _add_stage(self, stage: Stage) -> None:
        self.write_literals(stage.kind)
        self._location.append(stage.name)
        if reason := stage.get_unidentifiable_reason():
            self._raise_unless_keyed(reason)
        for path in stage.list_input_files():
            storage_options = getattr(stage, "storage_options", None)
            self.files_digest.update(compute_stamp(path, storage_options).encode())
            if is_http_url(path):
                self._add_http_version(path, get_http_validator(path, storage_options))
        # Unlike a state, a snapshot depends on the ordering and on the contents of a cache.
        excluded_names = {"label", *stage.tuning_fields} - {"deterministic", "memory"}
        self._add_sequence(
            "stage",
            [
                getattr(stage, field.name)
                for field in fields(stage)
                if field.name not in excluded_names
            ],
        )
        self._location.pop()

    def _add_http_version(self, url: str, validator: str) -> None:
        self.http_versions.add(f"{hashlib.sha256(url.encode()).hexdigest()[:16]} {validator}")
        if not validator:
            self._raise_unless_keyed(f"the server sends neither ETag nor Last-Modified for {url}")

    def _add_array(self, array: Array, tag: str) -> None:
        self.write_literals(tag, array.dtype, array.shape)
        if array.dtype.hasobject or array.dtype.kind in "SU":
            self._add_sequence("items", array.ravel().tolist())
        elif array.nbytes:
            for chunk in iter_array_chunks(array):
                self.digest.update(chunk)

    def _add_tensor(self, tensor: Any) -> None:
        try:
            array = as_host_array(tensor)
        except (TypeError, ValueError, RuntimeError):  # For example, a sparse tensor or JAX key.
            return self._add_reduced(tensor)
        self._add_array(array, type(tensor).__name__)

    def _add_code(self, code: CodeType) -> None:
        """Add `code` without its file name and line numbers, so that it may be moved."""
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_flags
        self.write_literals(code.co_code, code.co_exceptiontable, code.co_names, arguments)
        self.add_value(code.co_consts)
        self.templates.add_constants(code.co_consts)

    def _add_function(self, function: FunctionType) -> None:
        self._add_sequence("function", (get_stored_code(function), function.__defaults__))
        self.add_value(function.__kwdefaults__)
        # `functools.wraps` changes `__module__`, but not the globals.
        module = function.__globals__.get("__name__")
        self.module_names.add(module)
        if is_library(module):
            name = module, function.__qualname__
            if is_package_module(module):
                name = get_stored_name(function)
            self.write_literals(*name, get_module_version(module))
            self._add_named_values(get_closure_values(function))
        else:
            self.module_names.update(get_imported_modules(function.__code__))
            self._add_named_values(get_referenced_values(function) | vars(function))

    def _add_class(self, cls: type) -> None:
        module_name, name = get_stored_name(cls)
        self.write_literals("class", name)
        self.module_names.add(cls.__module__)
        if is_library(cls.__module__):
            return self.write_literals(module_name, get_module_version(cls.__module__))
        self.add_value(cls.__bases__)
        self._add_named_values(
            {
                key: member
                for key, member in vars(cls).items()
                if key not in _IGNORED_CLASS_ATTRIBUTES
            }
        )

    def _add_module(self, module: ModuleType) -> None:
        self.write_literals("module", module.__name__, get_module_version(module.__name__))
        self.module_names.add(module.__name__)
        source = vars(module).get("__file__")
        if source and not is_library(module.__name__) and os.path.isfile(source):
            with open(source, "rb") as file:
                self.write_literals(hashlib.file_digest(file, "sha256").digest())

    def _add_reduced(self, value: Any) -> None:
        """Add the parts of `value` that pickle would store, without pickling them."""
        cls = type(value)
        self.add_value(cls)
        if isinstance(value, QueueBase):
            return self._raise_unless_keyed("the contents of a queue depend on its producers")
        wrapped = getattr(value, "__wrapped__", None) if callable(value) else None
        if cls is classmethod or cls is staticmethod:
            return self.add_value(value.__func__)
        self.add_value(wrapped)
        try:
            reducer = copyreg.dispatch_table.get(cls)
            parts: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            if wrapped is None:
                self._raise_unless_keyed(f"a change in its {cls.__name__} cannot be detected")
            return
        if isinstance(parts, str):  # The name of a global, such as a compiled function.
            self.module_names.add(getattr(value, "__module__", None))
            self.write_literals(parts)
        else:
            parts = list(parts)
            if len(parts) > 2 and type(parts[2]) is dict:
                parts[2] = to_stored_attributes(cls, parts[2])
            self._add_sequence("object", [*parts[:3], *[list(items or ()) for items in parts[3:5]]])

    def _raise_unless_keyed(self, reason: str) -> None:
        """Report a value whose changes cannot be detected, unless the user passed a key."""
        if not self._has_user_key:
            raise FailedPreconditionError(
                f"A snapshot cannot detect whether the pipeline has changed: {reason} "
                f"(at {' > '.join(self._location[-4:])}). Pass key='...', and change the key "
                "whenever that value changes."
            )


def _is_output_stream(value: Any) -> bool:
    if value is sys.stdout or value is sys.stderr:
        return True
    return isinstance(value, io.IOBase) and not value.closed and not value.readable()
