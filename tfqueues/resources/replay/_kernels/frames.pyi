from typing import final

from tfqueues._kernels.storage.layout import Layout
from tfqueues.resources.replay._trajectory_spec import FrameGroup

@final
class FramePool:
    def __init__(
        self, group: FrameGroup, element_layout: Layout, record_layout: Layout, capacity: int
    ) -> None: ...
