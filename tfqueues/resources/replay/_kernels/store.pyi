from typing import Any, final

from tfqueues._kernels.waiting.resource import BroadcastResource
from tfqueues._specs.element import ElementSpec
from tfqueues.resources.replay._trajectory_spec import TrajectorySpec

@final
class ReplayStore(BroadcastResource):
    def __init__(
        self,
        spec: ElementSpec,
        capacity: int,
        alpha: float | None,
        epsilon: float,
        seed: int,
        trajectory_spec: TrajectorySpec | None,
        samples_per_insert: float,
        max_lead: int,
    ) -> None: ...
    def get_counts(self) -> dict[str, Any]: ...
    def save(self) -> dict[str, Any]: ...
    def load(self, state: Any) -> None: ...
