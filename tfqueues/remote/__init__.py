"""Access to any resource from other processes: `share` on one machine, and Ray on a cluster."""

from typing import TYPE_CHECKING

from tfqueues._exports import make_lazy_exports

if TYPE_CHECKING:
    from tfqueues.remote._client.handle import Handle as Handle
    from tfqueues.remote._client.queue_handle import QueueHandle as QueueHandle
    from tfqueues.remote._client.writer import Writer as Writer
    from tfqueues.remote._ray._lifecycle import find_on_ray as find_on_ray
    from tfqueues.remote._ray._lifecycle import on_ray as on_ray
    from tfqueues.remote._ray._lifecycle import remove_from_ray as remove_from_ray
    from tfqueues.remote._ray._lifecycle import shards_of as shards_of
    from tfqueues.remote._ray._worker_pool import RayWorkers as RayWorkers
    from tfqueues.remote._share import connect as connect
    from tfqueues.remote._share import share as share
else:
    # Lazy, so that a process that only unpickles a handle does not import asyncio.
    __getattr__, __dir__, __all__ = make_lazy_exports(
        globals(),
        {
            "_client.handle": ["Handle"],
            "_client.queue_handle": ["QueueHandle"],
            "_client.writer": ["Writer"],
            "_ray._lifecycle": ["find_on_ray", "on_ray", "remove_from_ray", "shards_of"],
            "_ray._worker_pool": ["RayWorkers"],
            "_share": ["connect", "share"],
        },
    )
