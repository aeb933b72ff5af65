from typing import Any

from typing_extensions import disjoint_base

from tfqueues._kernels.waiting.resource import Resource
from tfqueues._specs.component import Component
from tfqueues._specs.element import ElementSpec
from tfqueues.resources.staging._components import DeviceStager, StagingLimits

@disjoint_base
class StagingStore(Resource):
    def __init__(
        self,
        spec: ElementSpec,
        limits: StagingLimits,
        device_stager: DeviceStager | None,
        extra_components: tuple[Component, ...] = (),
    ) -> None: ...
    @property
    def spec(self) -> ElementSpec: ...
    def get_counts(self) -> dict[str, Any]: ...
    def save(self) -> list[Any]: ...
