"""The `parse_example` stage."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tfqueues.data._pipeline.blocks import ColumnarBlock, ElementBlock
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import (
    Cursor,
    ReadResult,
    Stage,
    Transform,
    TransformCursor,
    add_stage_note,
)
from tfqueues.errors import InvalidArgumentError
from tfqueues.records._example_parser import Features, FeatureSchema
from tfqueues.records._features import FixedLenFeature


def make_parse_example_stage(upstream: Stage, features: Features) -> Stage:
    """Return a stage that parses each serialized Example, or batch of them, from `upstream`."""
    return ParseExample(upstream, FeatureSchema.from_example_features(features).features)


@dataclass(frozen=True, eq=False)
class ParseExample(Transform):
    kind = "parse_example"
    shardable = True
    features: Features

    def open(self, context: Context) -> Cursor:
        return ParseExampleCursor(self, context)

    def cardinality(self) -> int:
        return self.input.cardinality()

    @property
    def is_elementwise(self) -> bool:
        return True

    def get_read_ahead_count(self) -> int:
        return self.input.get_read_ahead_count()


class ParseExampleCursor(TransformCursor):
    def __init__(self, stage: ParseExample, context: Context) -> None:
        super().__init__(stage, context)
        self.name = stage.name
        self.schema = FeatureSchema(stage.features)
        self.is_dense = all(type(feature) is FixedLenFeature for feature in stage.features.values())

    def read(self, limit: int) -> ReadResult:
        first_index, block = self.input.position, self.input.read(limit)
        if self.is_dense and len(block) > 1:
            # Parse single records together. If that fails, the loop below finds the bad one.
            with suppress(InvalidArgumentError, TypeError):
                return ColumnarBlock(self.schema.parse(tuple(block)), len(block))
        parts: list[ElementBlock | Exception] = []
        parsed: list[Any] = []
        for index, element in enumerate(block, first_index):
            try:
                parsed.append(self.schema.parse_record_or_batch(element))
            except Exception as error:
                parts += parsed, add_stage_note(error, self.name, index)
                parsed = []
        return (*parts, parsed) if parts else parsed
