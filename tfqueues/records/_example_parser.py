"""Parsing serialized Examples and SequenceExamples into arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array, as_host_array, is_tensor
from tfqueues._specs.sparse import SparseTensor
from tfqueues.errors import InvalidArgumentError
from tfqueues.records._features import Feature, FeatureKind, FixedLenSequenceFeature, VarLenFeature
from tfqueues.records._kernels.example import (
    FeatureNameIndex,
    FeatureTable,
    InvalidRowError,
    locate_features,
    read_feature_kinds,
)

Features = Mapping[str, Feature]
ParsedFeatures = dict[str, Any]
Records = tuple[bytes, ...]

# The field numbers of the two maps in a SequenceExample. An Example has only the first.
FEATURES_FIELD = 1
FEATURE_LISTS_FIELD = 2


class FeatureSchema:
    """Feature declarations by name, validated once for any number of batches."""

    def __init__(self, features: Features | None, parameter_name: str = "features") -> None:
        if not isinstance(features, Mapping | None):
            raise TypeError(
                f"{parameter_name} must be a dict of features by name, got {features!r}."
            )
        self.features: dict[str, Any] = dict(features or {})
        for name, feature in self.features.items():
            if not isinstance(name, str) or not isinstance(feature, Feature):
                raise TypeError(
                    f"{parameter_name} must map each name to a FixedLenFeature, VarLenFeature or "
                    f"FixedLenSequenceFeature of tfqueues.records, got {name!r}: {feature!r}."
                )
        self._name_index = FeatureNameIndex(tuple(map(str.encode, self.features)))

    @classmethod
    def from_example_features(cls, features: Features) -> "FeatureSchema":
        """Return the schema of Examples, which requires at least one feature."""
        if not (schema := cls(features)).features:
            raise InvalidArgumentError("features is empty: declare at least one feature.")
        return schema

    def parse(self, records: Records) -> ParsedFeatures:
        table, parsed = self._locate_features(records, FEATURES_FIELD), {}
        for column, (name, feature) in enumerate(self.features.items()):
            try:
                parsed[name] = feature._decode_rows(table, column)
            except InvalidRowError as error:
                row, reason = error.args
                raise _make_parse_error(row, f", feature {name!r}", reason) from None
        return parsed

    def parse_record_or_batch(self, serialized: Any) -> ParsedFeatures:
        """Parse a batch, or a single record without adding a batch dimension."""
        records, is_batched = _as_records(serialized)
        parsed = self.parse(records)
        return parsed if is_batched else _remove_batch_dimension(parsed)

    def parse_feature_lists(self, records: Records) -> tuple[ParsedFeatures, dict[str, Array]]:
        """Return the parsed feature lists, and the step counts of the dense ones."""
        table, parsed, lengths = self._locate_features(records, FEATURE_LISTS_FIELD), {}, {}
        for column, (name, feature) in enumerate(self.features.items()):
            if not isinstance(feature, FixedLenSequenceFeature | VarLenFeature):
                raise InvalidArgumentError(
                    f"The feature list {name!r} requires a FixedLenSequenceFeature or a "
                    f"VarLenFeature, got {feature!r}."
                )
            try:
                steps, step_counts = table.split_steps(column, not feature.allow_missing)
            except InvalidRowError as error:
                row, reason = error.args
                raise _make_parse_error(row, f", feature list {name!r}", reason) from None
            try:
                parsed[name] = feature._decode_steps(steps, step_counts)
            except InvalidRowError as error:
                step_index, reason = error.args
                row = int(np.searchsorted(step_counts.cumsum(), step_index, "right"))
                location = f", feature list {name!r}, step {step_index - step_counts[:row].sum()}"
                raise _make_parse_error(row, location, reason) from None
            if isinstance(feature, FixedLenSequenceFeature):
                lengths[name] = step_counts
        return parsed, lengths

    def _locate_features(self, records: Records, field_number: int) -> FeatureTable:
        try:
            try:
                return locate_features(records, field_number, self._name_index)
            except TypeError:  # The kernel accepts only `bytes`, the type in most batches.
                records = tuple(map(_encode_record, records))
            return locate_features(records, field_number, self._name_index)
        except InvalidRowError as error:
            raise _make_parse_error(error.args[0], "", error.args[1]) from None


def _make_parse_error(row: int, location: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"Example {row}{location}: {reason}.")


def _encode_record(record: Any) -> Any:
    """Convert a string, buffer or scalar tensor to `bytes`; return other values unchanged."""
    if is_tensor(record) and not isinstance(record, str | bytes | memoryview):
        array = as_host_array(record)
        record = array.item() if array.dtype.hasobject and not array.ndim else record
    if isinstance(record, str):
        return record.encode()
    is_buffer = isinstance(record, bytes | bytearray | memoryview)
    return bytes(memoryview(record)) if is_buffer else record


def _as_records(serialized: Any) -> tuple[Records, bool]:
    """Return the records in `serialized`, and whether `serialized` is a batch."""
    if isinstance(serialized, bytes | bytearray | memoryview | str):
        return (serialized if type(serialized) is bytes else _encode_record(serialized),), False
    if is_tensor(serialized):
        array = as_host_array(serialized)
        if array.dtype.kind not in "OTU" and array.size:
            # The dtype `S` drops the trailing zero bytes of each item.
            hint = "; create the array with dtype=object" if array.dtype.kind == "S" else ""
            raise TypeError(f"An array of {array.dtype} cannot hold serialized Examples{hint}.")
        if array.ndim > 1:
            raise InvalidArgumentError(
                f"Expected one record or a vector of them, got the shape {array.shape}."
            )
        return tuple(array.reshape(-1).tolist()), array.ndim == 1
    if isinstance(serialized, Mapping) or not isinstance(serialized, Iterable):
        raise TypeError(
            f"Expected bytes, a str or a batch of them, got {type(serialized).__name__}."
        )
    return tuple(serialized), True


def _as_single_record(serialized: Any) -> bytes:
    records, is_batched = _as_records(serialized)
    if is_batched:
        raise InvalidArgumentError(f"Expected one record, got a batch of {len(records)}.")
    return records[0]


def _remove_batch_dimension(parsed: ParsedFeatures) -> ParsedFeatures:
    """Return the values of a batch of one record."""
    return {
        name: SparseTensor(value.indices[:, 1:].copy(), value.values, value.dense_shape[1:])
        if type(value) is SparseTensor
        else value[0]
        for name, value in parsed.items()
    }


def parse_example(serialized: Any, features: Features) -> ParsedFeatures:
    """Parse serialized Examples into arrays.

    Args:
        serialized: A batch of records, as an iterable or a vector of `bytes` or `str`. A single
            record is also accepted, and its values have no batch dimension.
        features: A dict from each feature's name to a `FixedLenFeature`, `FixedLenSequenceFeature`
            or `VarLenFeature`.

    Returns:
        A dict from each name to an array, or to a `SparseTensor` for a `VarLenFeature`, with one
        row for each record.

    Raises:
        InvalidArgumentError: If `features` is empty, or a record is malformed or does not match
            `features`. The message names the record's index and the feature.
        TypeError: If `serialized` or `features` has an unsupported type.
    """
    return FeatureSchema.from_example_features(features).parse_record_or_batch(serialized)


def parse_single_example(serialized: Any, features: Features) -> ParsedFeatures:
    """Parse one serialized Example.

    Args:
        serialized: One record, as `bytes` or `str`.
        features: The feature declarations by name, as for `parse_example`.

    Returns:
        A dict from each name to a scalar, an array or a `SparseTensor`, without a batch dimension.

    Raises:
        InvalidArgumentError: If `serialized` is a batch, is malformed or does not match `features`,
            or if `features` is empty.
        TypeError: If `serialized` or `features` has an unsupported type.
    """
    return parse_example(_as_single_record(serialized), features)


def parse_sequence_example(
    serialized: Any,
    context_features: Features | None = None,
    sequence_features: Features | None = None,
) -> tuple[ParsedFeatures, ParsedFeatures, ParsedFeatures]:
    """Parse serialized SequenceExamples into arrays.

    Args:
        serialized: A batch of records or a single record, as for `parse_example`.
        context_features: The declarations of the context's features, by name.
        sequence_features: A dict from each feature list's name to a `FixedLenSequenceFeature` or a
            `VarLenFeature`.

    Returns:
        Three dicts by name: the context features, the feature lists, and the unpadded lengths of
        the lists that are declared as `FixedLenSequenceFeature`.

    Raises:
        InvalidArgumentError: If no feature is declared, if `sequence_features` has a
            `FixedLenFeature`, or if a record is malformed or does not match the declarations.
        TypeError: If an argument has an unsupported type.
    """
    if not (context_features or sequence_features):
        raise InvalidArgumentError("context_features and sequence_features are both empty.")
    records, is_batched = _as_records(serialized)
    context = FeatureSchema(context_features, "context_features").parse(records)
    feature_lists, lengths = FeatureSchema(
        sequence_features, "sequence_features"
    ).parse_feature_lists(records)
    if is_batched:
        return context, feature_lists, lengths
    return (
        _remove_batch_dimension(context),
        _remove_batch_dimension(feature_lists),
        _remove_batch_dimension(lengths),
    )


def parse_single_sequence_example(
    serialized: Any,
    context_features: Features | None = None,
    sequence_features: Features | None = None,
) -> tuple[ParsedFeatures, ParsedFeatures]:
    """Parse one serialized SequenceExample.

    Args:
        serialized: One record, as `bytes` or `str`.
        context_features: The declarations of the context's features, by name.
        sequence_features: The declarations of the feature lists, as for `parse_sequence_example`.

    Returns:
        Two dicts by name: the context features and the feature lists.

    Raises:
        InvalidArgumentError: If `serialized` is a batch, or as for `parse_sequence_example`.
        TypeError: If an argument has an unsupported type.
    """
    return parse_sequence_example(
        _as_single_record(serialized), context_features, sequence_features
    )[:2]


def decode_example(serialized: Any) -> dict[str, Array]:
    """Decode every feature of one Example, without declarations, to inspect a file.

    Args:
        serialized: One record, as `bytes` or `str`.

    Returns:
        A dict from each feature's name, in sorted order, to a flat array of its values.

    Raises:
        InvalidArgumentError: If `serialized` is a batch, is malformed, or has a name that is not
            UTF-8.
        TypeError: If `serialized` has an unsupported type.
    """
    record = _encode_record(_as_single_record(serialized))
    try:
        kinds = {name.decode(): kind for name, kind in read_feature_kinds(record).items()}
    except InvalidRowError as error:
        raise _make_parse_error(0, "", error.args[1]) from None
    except UnicodeDecodeError as error:
        raise _make_parse_error(0, "", f"the name {error.object!r} is not UTF-8") from None
    features = {
        name: VarLenFeature(FeatureKind(kinds[name] or FeatureKind.FLOAT).dtype)
        for name in sorted(kinds)
    }
    return {name: value.values for name, value in FeatureSchema(features).parse((record,)).items()}
