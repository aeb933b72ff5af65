"""The in-memory `cache` stage. `snapshot` contains the variant that writes a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from tfqueues.data._pipeline.blocks import ElementBlock, copy_block
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import Cursor, Stage, Transform, TransformCursor


class CacheStorage:
    """The contents that all iterations over one cache share. An unpickled copy is empty."""

    blocks: list[ElementBlock] | None = None
    """None until an iteration has read the entire input without an error."""

    def get_part(self, count: int, index: int) -> "CacheStorage":
        """Return the storage for the part `index` of `count` of the input."""
        parts: dict[tuple[int, int], CacheStorage] = vars(self).setdefault("parts", {})
        return parts.setdefault((count, index), CacheStorage())

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheStorage, ()


@dataclass(frozen=True, eq=False)
class Cache(Transform):
    kind = "cache"
    tuning_fields = ("memory",)
    shardable = True
    memory: CacheStorage = field(default_factory=CacheStorage)

    def open(self, context: Context) -> Cursor:
        # With an empty key, the input yields the same elements in every iteration and epoch.
        return CacheCursor(self, replace(context, key=()))

    def cardinality(self) -> int:
        return self.input.cardinality()

    def rebuild_on(self, other: Stage) -> Stage:
        return Cache(other, label=self.label)


class CacheCursor(TransformCursor):
    state_attributes = ("input", "blocks", "replayed_count", "has_failed")
    state_keys: ClassVar[Mapping[str, str]] = {
        "blocks": "runs",
        "replayed_count": "replayed",
        "has_failed": "spoiled",
    }

    def __init__(self, stage: Cache, context: Context) -> None:
        super().__init__(stage, context)
        self.storage = stage.memory
        blocks = self.storage.blocks
        self.blocks = [] if blocks is None else blocks
        # The number of blocks returned from a complete cache, or None while filling the cache.
        self.replayed_count = None if blocks is None else 0
        # After an error nothing is cached, or later iterations would silently omit that element.
        self.has_failed = False

    def read(self, limit: int) -> ElementBlock:
        if self.replayed_count is not None:
            self.storage.blocks = self.blocks
            index, self.replayed_count = self.replayed_count, self.replayed_count + 1
            return copy_block(self.blocks[index]) if index < len(self.blocks) else []
        try:
            block = self.input.read(limit)
        except Exception:
            self.has_failed, self.blocks = True, []
            raise
        if block and not self.has_failed:
            self.blocks.append(copy_block(block))
        elif not self.has_failed:
            self.storage.blocks = self.blocks
        return block
