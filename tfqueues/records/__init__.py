"""TFRecord files and `Example` messages. Reading and writing files requires the `records` extra."""

from tfqueues._specs.sparse import SparseTensor
from tfqueues.records._compression import TFRecordOptions
from tfqueues.records._example_parser import (
    decode_example,
    parse_example,
    parse_sequence_example,
    parse_single_example,
    parse_single_sequence_example,
)
from tfqueues.records._example_serializer import serialize_example, serialize_sequence_example
from tfqueues.records._features import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from tfqueues.records._files import matching_files
from tfqueues.records._reader import TFRecordReader
from tfqueues.records._record_input import RecordInput
from tfqueues.records._writer import TFRecordWriter

__all__ = [
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "RecordInput",
    "SparseTensor",
    "TFRecordOptions",
    "TFRecordReader",
    "TFRecordWriter",
    "VarLenFeature",
    "decode_example",
    "matching_files",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "serialize_example",
    "serialize_sequence_example",
]
