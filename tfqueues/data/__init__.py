"""Datasets and the `Loader`, which turn files, arrays and iterables into batches."""

from typing import TYPE_CHECKING

from tfqueues._exports import make_lazy_exports

if TYPE_CHECKING:
    from tfqueues.data._arguments import AUTOTUNE as AUTOTUNE
    from tfqueues.data._dataset import Dataset as Dataset
    from tfqueues.data._images.normalization import normalize_images as normalize_images
    from tfqueues.data._iterator import DatasetIterator as DatasetIterator
    from tfqueues.data._loader.loader import Loader as Loader
    from tfqueues.data._pipeline.stage import INFINITE_CARDINALITY as INFINITE_CARDINALITY
    from tfqueues.data._pipeline.stage import UNKNOWN_CARDINALITY as UNKNOWN_CARDINALITY
    from tfqueues.data._pipeline.statistics import StageStatistics as StageStatistics
    from tfqueues.data._pipeline.statistics import StatsAggregator as StatsAggregator
    from tfqueues.data._pipeline.thread_limits import ThreadPool as ThreadPool
    from tfqueues.data._readers.csv.csv_dataset import CsvDataset as CsvDataset
    from tfqueues.data._readers.csv.read_csv import read_csv as read_csv
    from tfqueues.data._readers.image_directory import read_image_directory as read_image_directory
    from tfqueues.data._readers.lmdb_dataset import LMDBDataset as LMDBDataset
    from tfqueues.data._readers.record_datasets import TFRecordDataset as TFRecordDataset
    from tfqueues.data._readers.record_datasets import list_files as list_files
    from tfqueues.data._readers.record_datasets import (
        parse_example_dataset as parse_example_dataset,
    )
    from tfqueues.data._readers.shards.jsonl import read_jsonl as read_jsonl
    from tfqueues.data._readers.shards.parquet import read_parquet as read_parquet
    from tfqueues.data._readers.shards.tar import read_tar as read_tar
    from tfqueues.data._readers.sql import SqlDataset as SqlDataset
    from tfqueues.data._sources.tfrecord import write_tfrecord as write_tfrecord
    from tfqueues.data._transforms.group import Reducer as Reducer
else:
    # Lazy, so that a worker process imports only the stage that it runs.
    __getattr__, __dir__, __all__ = make_lazy_exports(
        globals(),
        {
            "_arguments": ["AUTOTUNE"],
            "_dataset": ["Dataset"],
            "_images.normalization": ["normalize_images"],
            "_iterator": ["DatasetIterator"],
            "_loader.loader": ["Loader"],
            "_pipeline.stage": ["INFINITE_CARDINALITY", "UNKNOWN_CARDINALITY"],
            "_pipeline.statistics": ["StageStatistics", "StatsAggregator"],
            "_pipeline.thread_limits": ["ThreadPool"],
            "_readers.csv.csv_dataset": ["CsvDataset"],
            "_readers.csv.read_csv": ["read_csv"],
            "_readers.image_directory": ["read_image_directory"],
            "_readers.lmdb_dataset": ["LMDBDataset"],
            "_readers.record_datasets": ["TFRecordDataset", "list_files", "parse_example_dataset"],
            "_readers.shards.jsonl": ["read_jsonl"],
            "_readers.shards.parquet": ["read_parquet"],
            "_readers.shards.tar": ["read_tar"],
            "_readers.sql": ["SqlDataset"],
            "_sources.tfrecord": ["write_tfrecord"],
            "_transforms.group": ["Reducer"],
        },
    )
