"""Sessions, which run a step on batches on a device, and the staging of batches for them."""

from tfqueues.sessions._device import Device
from tfqueues.sessions._engines import list_devices
from tfqueues.sessions._prefetch_to_device import prefetch_to_device
from tfqueues.sessions._session import Session, SessionStatistics
from tfqueues.sessions._staging_areas import MapStagingArea, StagingArea
from tfqueues.sessions._stream import Stream

__all__ = [
    "Device",
    "MapStagingArea",
    "Session",
    "SessionStatistics",
    "StagingArea",
    "Stream",
    "list_devices",
    "prefetch_to_device",
]
