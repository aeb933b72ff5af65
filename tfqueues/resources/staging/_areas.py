"""Base classes of the staging areas.

The public classes are in `tfqueues.sessions`, because their constructors resolve devices.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from tfqueues._specs.element import ElementSpec, make_declared_spec, prefix_errors
from tfqueues._specs.methods import MethodSpec, MethodTable
from tfqueues._specs.shapes import as_shapes
from tfqueues._specs.statistics import register_observable
from tfqueues.resources._containers import get_or_create_store
from tfqueues.resources.staging._base import KeyedStagingResource, StagingResource
from tfqueues.resources.staging._components import DeviceStager, StagingLimits
from tfqueues.resources.staging._kernels.area import StagingAreaCore, StagingAreaStore
from tfqueues.resources.staging._kernels.map_area import MapStagingAreaCore, MapStagingStore

AreaStore = TypeVar("AreaStore", StagingAreaStore, MapStagingStore)


def make_staging_spec(display_name: str, dtypes: Any, shapes: Any, names: Any) -> ElementSpec:
    """Validate the constructor arguments of a staging area, and return its element spec."""
    if not isinstance(dtypes, list | tuple):
        raise TypeError(f"{display_name}: dtypes must be a list, got {dtypes!r}.")
    with prefix_errors(display_name):
        shapes = None if shapes is None else as_shapes(shapes)
    return make_declared_spec(display_name, dtypes, shapes, names)


def _list_components(values: list[Any] | dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(values.values() if isinstance(values, dict) else values)


class StagingAreaMixin(StagingResource):
    """The properties and methods that both staging areas have."""

    _method_specs: ClassVar[MethodTable] = {
        "put": MethodSpec(copies_arguments=True),
        "get": MethodSpec(restore_method="_restore_get"),
    }

    if TYPE_CHECKING:

        @property
        def _store(self) -> StagingAreaStore | MapStagingStore: ...

    @property
    def names(self) -> list[Any] | None:
        """The component names, or None if the components are unnamed."""
        return self._store.spec.names

    @property
    def capacity(self) -> int:
        """The maximum number of complete elements, or 0 for no limit."""
        return self._limits.capacity

    @property
    def memory_limit(self) -> int:
        """The maximum number of stored bytes, or 0 for no limit."""
        return self._limits.memory_limit

    def clear(self) -> None:
        """Discard all stored elements, which frees capacity for blocked `put` calls."""
        self._store.check_owner_process().clear()

    def close(self) -> None:
        """Close the area. Closing a closed area has no effect.

        Blocked and later `put` calls raise `CancelledError`. Complete elements can still be read,
        and a `get` or `peek` that would wait raises `OutOfRangeError`.
        """
        self._store.check_owner_process().close_immediately(None)


def _get_or_create_area_store(
    shared_name: str | None,
    create_store: Callable[[], AreaStore],
    spec: ElementSpec,
    limits: StagingLimits,
    device_stager: DeviceStager | None,
    settings: Mapping[str, object],
) -> AreaStore:
    """Return the store that is registered as `shared_name`, or the result of `create_store`."""

    def get_declaration() -> dict[str, object]:
        return {**settings, "elements": str(spec), **vars(limits), "device": str(device_stager)}

    return get_or_create_store(shared_name, get_declaration, create_store)


class StagingAreaBase(StagingAreaCore, StagingAreaMixin):
    """`StagingArea` without the parsing of its constructor arguments."""

    _kind = "staging area"

    def __init__(
        self,
        spec: ElementSpec,
        limits: StagingLimits,
        device_stager: DeviceStager | None,
        name: str,
        shared_name: str | None,
    ) -> None:
        store_arguments = spec, limits, device_stager
        settings = {"class": "StagingArea"}
        store = _get_or_create_area_store(
            shared_name, lambda: StagingAreaStore(*store_arguments), *store_arguments, settings
        )
        super().__init__(store)
        self._name, self._limits = name, limits
        register_observable(self)

    def _restore_get(self, values: Any, serial: int, timeout: object = None) -> None:
        self._store.requeue(_list_components(values), serial)


class MapStagingAreaBase(MapStagingAreaCore, KeyedStagingResource, StagingAreaMixin):
    """`MapStagingArea` without the parsing of its constructor arguments."""

    _kind = "map staging area"

    def __init__(
        self,
        spec: ElementSpec,
        limits: StagingLimits,
        device_stager: DeviceStager | None,
        name: str,
        shared_name: str | None,
        ordered: bool,
    ) -> None:
        store_arguments = spec, limits, device_stager
        settings = {"class": "MapStagingArea", "ordered": ordered}
        store = _get_or_create_area_store(
            shared_name,
            lambda: MapStagingStore(*store_arguments, ordered),
            *store_arguments,
            settings,
        )
        super().__init__(store)
        self._name, self._limits, self._ordered = name, limits, ordered
        register_observable(self)

    def _restore_get(
        self, result: Any, serial: int, key: Any = None, indices: Any = None, timeout: object = None
    ) -> None:
        self._store.requeue(result[0], indices, _list_components(result[1]), serial)

    @property
    def ordered(self) -> bool:
        """Whether a `get` without a key returns the entry with the smallest key."""
        return self._ordered
