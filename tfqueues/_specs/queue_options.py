"""A queue's limits and dequeue order."""

import enum
import os
from dataclasses import dataclass
from typing import Any

from tfqueues._utils.arguments import as_count, as_integer
from tfqueues.errors import InvalidArgumentError


class QueueOrder(enum.Enum):
    ARRIVAL = enum.auto()
    PRIORITY = enum.auto()
    RANDOM = enum.auto()


@dataclass(frozen=True)
class QueueOptions:
    """The validated options of a queue. A limit of None means unbounded."""

    order: QueueOrder
    capacity: int | None
    memory_limit: int | None
    min_after_dequeue: int
    seed: int | None
    deterministic: bool
    drops_oldest: bool

    def make_generator_seed(self) -> int:
        """Return a random seed if `seed` is None, and otherwise `seed` reduced as in TensorFlow."""
        return int.from_bytes(os.urandom(8)) if self.seed is None else self.seed % (2**31 - 1)


def make_queue_options(
    display_name: str,
    order: QueueOrder,
    capacity: Any,
    memory_limit: Any,
    min_after_dequeue: Any = 0,
    seed: Any = None,
    deterministic: bool = False,
    *,
    overflow: str = "wait",
) -> QueueOptions:
    """Validate a queue constructor's arguments. A negative `capacity` means unbounded."""
    if capacity is None or as_integer(capacity, f"{display_name}: capacity") < 0:
        capacity = None
    elif capacity == 0:
        raise InvalidArgumentError(f"{display_name}: capacity is 0; for no limit, pass None.")
    else:
        capacity = as_count(capacity, f"{display_name}: capacity")
    if memory_limit is not None:
        memory_limit = as_count(memory_limit, f"{display_name}: memory_limit") or None
    min_after_dequeue = as_count(min_after_dequeue, f"{display_name}: min_after_dequeue")
    if capacity is not None and min_after_dequeue >= capacity:
        raise InvalidArgumentError(
            f"{display_name}: min_after_dequeue={min_after_dequeue} must be less than "
            f"capacity={capacity}."
        )
    if seed is not None:
        seed = as_integer(seed, f"{display_name}: seed")
    if overflow not in ("wait", "drop_oldest"):
        raise InvalidArgumentError(
            f"{display_name}: overflow must be 'wait' or 'drop_oldest', got {overflow!r}."
        )
    return QueueOptions(
        order,
        capacity,
        memory_limit,
        min_after_dequeue,
        seed,
        bool(deterministic),
        overflow != "wait",
    )
