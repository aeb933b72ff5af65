"""Detection of this process's rank in a distributed job."""

import os
import sys
from typing import Any, NamedTuple

# Whether this process was forked from a rank, whose connection to the store it must not use.
_has_inherited_group = False


class JobRank(NamedTuple):
    """The index of a process in a distributed job, and the number of processes."""

    rank: int
    world_size: int


def _is_process_group_initialized() -> bool:
    """Return whether `torch.distributed` has a default process group, without importing torch."""
    # The function is missing in builds without distributed support, and during the import.
    return bool(getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)())


def detect_rank() -> JobRank:
    """Return the rank from `torch.distributed`, `jax.distributed`, or `RANK` and `WORLD_SIZE`.

    Neither library is imported. A process that is not part of a job is rank 0 of 1.
    """
    if _is_process_group_initialized():
        distributed = sys.modules["torch.distributed"]
        return JobRank(distributed.get_rank(), distributed.get_world_size())
    # Older versions of JAX have no `is_initialized`.
    if getattr(sys.modules.get("jax.distributed"), "is_initialized", bool)():
        jax = sys.modules["jax"]
        return JobRank(jax.process_index(), jax.process_count())
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return JobRank(int(rank), int(world_size))
    return JobRank(0, 1)


def get_job_store() -> Any:
    """Return the key-value store of `torch.distributed`, or None without other ranks."""
    if _has_inherited_group or not _is_process_group_initialized() or detect_rank().world_size == 1:
        return None
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def _record_inherited_group() -> None:
    global _has_inherited_group
    _has_inherited_group = _is_process_group_initialized()


os.register_at_fork(after_in_child=_record_inherited_group)
