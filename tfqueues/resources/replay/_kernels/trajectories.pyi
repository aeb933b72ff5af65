from typing import final

from tfqueues._kernels.storage.layout import Layout
from tfqueues.resources.replay._trajectory_spec import TrajectorySpec

@final
class TrajectoryIndex:
    def __init__(
        self, spec: TrajectorySpec, element_layout: Layout, record_layout: Layout, capacity: int
    ) -> None: ...
