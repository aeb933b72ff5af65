"""The names under which this package's classes and functions appear in stored data.

States and checkpoint files name the classes of their values, serialized datasets are pickles, and
snapshot fingerprints hash class names. The tables here map the names of version 0.1 to the current
ones. Update them when you move or rename a listed object or one of its instance attributes.
"""

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

_PACKAGE = "tfqueues"

# Stored name -> current name, both as "module:name" with the module relative to the package.
# A public object's current name is its public one.
STORED_NAMES = {
    "_specs.component:Component": "_specs.component:Component",
    "_specs.dtypes:Family": "_specs.dtypes:DTypeFamily",
    "_specs.element:ElementSpec": "_specs.element:ElementSpec",
    "_specs.gradients:IndexedSlices": ":IndexedSlices",
    "_specs.gradients:SparseGradient": "resources.accumulators._gradients:SparseGradient",
    "_specs.histogram:Histogram": ":Histogram",
    "_specs.parts:BarrierBatch": "resources.staging._components:BarrierBatch",
    "_specs.sparse:SparseTensor": "records:SparseTensor",
    "_specs.structure:Node": "_specs.structure:Node",
    "checkpoints._archive:MissingFileError": "checkpoints._archive:MissingFileError",
    "data._collating:Pads": "data._pipeline.collation:PaddingOptions",
    "data._context:Randomness": "data._pipeline.context:SeedState",
    "data._dataset:Dataset": "data:Dataset",
    "data._dataset:_reduce_window": "data._dataset:_reduce_window",
    "data._limits:ThreadPool": "data:ThreadPool",
    "data._metering:StageStatistics": "data:StageStatistics",
    "data._records._datasets:TFRecordDataset": "data:TFRecordDataset",
    "data._records._datasets:_one_file": "data._readers.record_datasets:_make_file_dataset",
    "data._records._names:FileNames": "data._sources.list_files:FileNames",
    "data._records._parsing:ParseExample": "data._transforms.parse_example:ParseExample",
    "data._records._reading:TFRecords": "data._sources.tfrecord:TFRecords",
    "data._runs:Columns": "data._pipeline.blocks:ColumnarBlock",
    "data._snapshots._fingerprint:Fingerprint": "data._transforms.snapshot.fingerprint:Fingerprint",
    "data._snapshots._stage:FileCache": "data._transforms.snapshot.stage:FileCache",
    "data._snapshots._stage:Snapshot": "data._transforms.snapshot.stage:Snapshot",
    "data._stages._batching:Batch": "data._transforms.batch:Batch",
    "data._stages._batching:DenseToSparseBatch": "data._transforms.batch:DenseToSparseBatch",
    "data._stages._batching:PaddedBatch": "data._transforms.batch:PaddedBatch",
    "data._stages._batching:SlidingWindow": "data._transforms.batch:SlidingWindow",
    "data._stages._batching:Unbatch": "data._transforms.batch:Unbatch",
    "data._stages._combining:Concatenate": "data._transforms.combine:Concatenate",
    "data._stages._combining:Directed": "data._transforms.combine:ChooseFromDatasets",
    "data._stages._combining:Sampled": "data._transforms.combine:SampleFromDatasets",
    "data._stages._combining:Zip": "data._transforms.combine:Zip",
    "data._stages._elementwise:Filter": "data._transforms.elementwise:Filter",
    "data._stages._elementwise:Scan": "data._transforms.elementwise:Scan",
    "data._stages._elementwise:TakeWhile": "data._transforms.elementwise:TakeWhile",
    "data._stages._elementwise:Unique": "data._transforms.elementwise:Unique",
    "data._stages._epochs:Cache": "data._transforms.cache:Cache",
    "data._stages._epochs:Memory": "data._transforms.cache:CacheStorage",
    "data._stages._epochs:Repeat": "data._transforms.repeat:Repeat",
    "data._stages._epochs:Shuffle": "data._transforms.shuffle:Shuffle",
    "data._stages._grouping:Buckets": "data._transforms.group:BucketBySequenceLength",
    "data._stages._grouping:GroupByReducer": "data._transforms.group:GroupByReducer",
    "data._stages._grouping:Reducer": "data:Reducer",
    "data._stages._grouping:Windows": "data._transforms.group:GroupByWindow",
    "data._stages._live:Dequeued": "data._sources.generators:QueueSource",
    "data._stages._live:Generated": "data._sources.generators:GeneratorSource",
    "data._stages._mapping:Map": "data._transforms.map:Map",
    "data._stages._mapping:MaxIntraOpParallelism": "data._transforms.map:MaxIntraOpParallelism",
    "data._stages._mapping:Prefetch": "data._transforms.map:Prefetch",
    "data._stages._mapping:WithThreadPool": "data._transforms.map:WithThreadPool",
    "data._stages._memory:Counter": "data._sources.memory:Counter",
    "data._stages._memory:Random": "data._sources.memory:Random",
    "data._stages._memory:Range": "data._sources.memory:Range",
    "data._stages._memory:Slices": "data._sources.memory:TensorSlices",
    "data._stages._nesting:FlatMap": "data._transforms.interleave:FlatMap",
    "data._stages._nesting:Interleave": "data._transforms.interleave:Interleave",
    "data._stages._racing:ChooseFastest": "data._transforms.choose_fastest:ChooseFastest",
    "data._stages._racing:ChooseFastestBranch": (
        "data._transforms.choose_fastest:ChooseFastestBranch"
    ),
    "data._stages._selecting:IgnoreErrors": "data._transforms.select:IgnoreErrors",
    "data._stages._selecting:Sample": "data._transforms.select:Sample",
    "data._stages._selecting:Shard": "data._transforms.select:Shard",
    "data._stages._selecting:Skip": "data._transforms.select:Skip",
    "data._stages._selecting:Take": "data._transforms.select:Take",
    "data._stages._watching:AssertNext": "data._transforms.diagnostics:AssertNext",
    "data._stages._watching:BytesProducedStats": "data._transforms.diagnostics:BytesProducedStats",
    "data._stages._watching:LatencyStats": "data._transforms.diagnostics:LatencyStats",
    "data._stages._watching:SetStatsAggregator": "data._transforms.diagnostics:SetStatsAggregator",
    "data._stages._watching:Sleep": "data._transforms.diagnostics:Sleep",
    "data._statistics:StatsAggregator": "data:StatsAggregator",
    "data._tables._columns:Column": "data._readers.csv.columns:Column",
    "data._tables._csv_dataset:CsvDataset": "data:CsvDataset",
    "data._tables._csv_dataset:DeclaredCsv": "data._readers.csv.csv_dataset:DeclaredCsv",
    "data._tables._csv:Dialect": "data._readers.csv.cursor:Dialect",
    "data._tables._lmdb:Databases": "data._readers.lmdb_dataset:LmdbSource",
    "data._tables._lmdb:LMDBDataset": "data:LMDBDataset",
    "data._tables._read_csv:InferredCsv": "data._readers.csv.read_csv:InferredCsv",
    "data._tables._sql:Query": "data._readers.sql:SqlSource",
    "data._tables._sql:SqlDataset": "data:SqlDataset",
    "records._compression:TFRecordOptions": "records:TFRecordOptions",
    "records._features:Feature": "records._features:Feature",
    "records._features:FixedLenFeature": "records:FixedLenFeature",
    "records._features:FixedLenSequenceFeature": "records:FixedLenSequenceFeature",
    "records._features:Kind": "records._features:FeatureKind",
    "records._features:VarLenFeature": "records:VarLenFeature",
    "resources._accumulators:AccumulatorStatistics": ":AccumulatorStatistics",
    "resources._holder:ExpiredEntry": ":ExpiredEntry",
    "resources._holder:IncompleteEntry": ":IncompleteEntry",
    "resources._holder:StagingStatistics": ":StagingStatistics",
    "resources._latest:LatestStatistics": ":LatestStatistics",
    "resources._queue_base:QueueStatistics": ":QueueStatistics",
    "resources._replay:ReplayStatistics": ":ReplayStatistics",
    "resources._stack:StackStatistics": ":StackStatistics",
    "resources._tensor_array:TensorArrayStatistics": ":TensorArrayStatistics",
    "runners._feed_state:FeedStatistics": ":FeedStatistics",
}

# Stored class name -> current attribute name -> stored attribute name. None marks an attribute
# that was added later, whose default is a class attribute. Entries apply to subclasses too.
STORED_ATTRIBUTES: dict[str, dict[str, str | None]] = {
    "_specs.component:Component": {"display_name": "owner", "is_opaque": None},
    "_specs.element:ElementSpec": {"display_name": "owner"},
    "data._context:Randomness": {"iteration_count": "passes", "varies_by_iteration": "varies"},
    "data._stages._nesting:Interleave": {"prefetch_count": "spares"},
    "data._tables._columns:Column": {"rejects_codes": None},
}

# Stored function name -> source code whose bytecode fingerprints hash instead of the function's.
# The package inserts these functions into pipelines. The imports affect the bytecode of calls.
STORED_SOURCES = {
    "data._dataset:_reduce_window": """
def _reduce_window(reduce_func, key, window):
    return reduce_func(key, Dataset.from_list(window))
""",
    "data._records._datasets:_one_file": """
import os, _names, Dataset, TFRecords
def _one_file(compression, storage_options, path):
    names = _names.FileNames((os.fsdecode(path),), storage_options)
    return Dataset(TFRecords(names, compression, storage_options))
""",
}


def is_package_module(module_name: str | None) -> bool:
    """Return whether `module_name` is this package or one of its modules."""
    return str(module_name).partition(".")[0] == _PACKAGE


def find_class(module_name: str, qualified_name: str) -> Any:
    """Return the class that stored data names, or None if it is not loaded.

    Only modules in `STORED_NAMES` are imported, so stored data cannot cause other code to run.
    """
    found = _migrate_name(module_name, qualified_name)
    if found is None:
        found = sys.modules.get(module_name)
        for part in qualified_name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def get_stored_name(value: type | FunctionType) -> tuple[str, str]:
    """Return the module name and the qualified name that fingerprints use for `value`."""
    if stored_name := _find_stored_name(value):
        module_name, name = stored_name.split(":")
        return f"{_PACKAGE}.{module_name}", name
    return value.__module__, value.__qualname__


def get_stored_code(function: FunctionType) -> CodeType:
    """Return the code object that fingerprints hash for `function`."""
    source = STORED_SOURCES.get(_find_stored_name(function) or "")
    if source is None:
        return function.__code__
    constants = compile(source, "<stored>", "exec").co_consts
    return next(constant for constant in constants if isinstance(constant, CodeType))


def to_stored_attributes(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the `attributes` of an instance of `cls` as fingerprints hash them."""
    stored_names = _get_stored_attribute_names(cls)
    if not stored_names:
        return attributes
    return {
        stored_names.get(name) or name: value
        for name, value in attributes.items()
        if stored_names.get(name, name) is not None or value != getattr(cls, name)
    }


def load_pickle(data: bytes, offset: int) -> Any:
    """Unpickle `data[offset:]`, which may use the stored names of objects and attributes."""
    file = io.BytesIO(data)
    file.seek(offset)
    unpickler = _MigratingUnpickler(file)
    result = unpickler.load()
    # The memo holds every instance that was unpickled.
    for instance in unpickler.memo.copy().values():
        cls: type = type(instance)
        for name, stored_name in _get_stored_attribute_names(cls).items():
            if stored_name in vars(instance):
                vars(instance)[name] = vars(instance).pop(stored_name)
    return result


class _MigratingUnpickler(pickle.Unpickler):
    memo: Any

    def find_class(self, module_name: str, name: str) -> Any:
        if (found := _migrate_name(module_name, name)) is not None:
            return found
        while True:
            try:
                return super().find_class(module_name, name)
            except (AttributeError, ModuleNotFoundError):
                if not module_name.startswith(f"{_PACKAGE}."):
                    raise
            # A public object that has moved is still exported by an enclosing package.
            module_name = module_name.rpartition(".")[0]


def import_current_object(stored_name: str) -> Any:
    """Return the current class or function for a key of `STORED_NAMES`."""
    module_name, name = STORED_NAMES[stored_name].split(":")
    return getattr(importlib.import_module(f".{module_name}", _PACKAGE), name)


def _migrate_name(module_name: str, qualified_name: str) -> Any:
    """Return the current object for a stored name, or None if the name is not in the table."""
    stored_name = f"{module_name.removeprefix(f'{_PACKAGE}.')}:{qualified_name}"
    is_listed = is_package_module(module_name) and stored_name in STORED_NAMES
    return import_current_object(stored_name) if is_listed else None


def _find_stored_name(value: type | FunctionType) -> str | None:
    """Return the key of `STORED_NAMES` for `value`, or None if `value` is not listed."""
    if is_package_module(value.__module__):
        suffix = f":{value.__qualname__}"
        for stored_name, current_name in STORED_NAMES.items():
            if current_name.endswith(suffix) and import_current_object(stored_name) is value:
                return stored_name
    return None


@functools.lru_cache(maxsize=256)
def _get_stored_attribute_names(cls: type) -> Mapping[str, str | None]:
    """Return the merged entries of `STORED_ATTRIBUTES` for `cls` and its base classes."""
    names: dict[str, str | None] = {}
    for base in reversed(cls.__mro__):
        names |= STORED_ATTRIBUTES.get(_find_stored_name(base) or "", {})
    return names
