"""`Device`, an engine-independent device identifier, and the parser for device names."""

import re
from dataclasses import dataclass

from tfqueues._utils.arguments import as_count
from tfqueues.errors import InvalidArgumentError

# Matches "cuda", "cuda:1", and TensorFlow's "/GPU:1" and "/job:localhost/task:0/device:GPU:1".
_DEVICE_NAME_PATTERN = re.compile(r"(?:.*/)?(?:device:)?([a-z_]+)(?::(\d+))?", re.IGNORECASE)


@dataclass(frozen=True, order=True)
class Device:
    """Identifies a device for every engine. `Device("cuda", 1)` can be written `"cuda:1"`.

    Args:
        kind: The device type, such as `"cpu"` or `"cuda"`. It is converted to lower case, and
            `"gpu"` becomes `"cuda"`.
        index: The zero-based index among the devices of that type.

    Raises:
        InvalidArgumentError: `kind` is not an identifier, or `index` is negative.
        TypeError: `index` is not an integer.
    """

    kind: str
    index: int = 0

    def __post_init__(self) -> None:
        as_count(self.index, "Device: index")
        if not (isinstance(self.kind, str) and self.kind.isidentifier()):
            raise InvalidArgumentError(
                f"Device: kind must be an identifier such as 'cuda', got {self.kind!r}."
            )
        device_type = self.kind.lower()
        object.__setattr__(self, "kind", "cuda" if device_type == "gpu" else device_type)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"


CPU = Device("cpu")


def parse_device(name: str) -> Device:
    match = _DEVICE_NAME_PATTERN.fullmatch(name)
    if match is None:
        raise InvalidArgumentError(f"{name!r} is not a device name, such as 'cpu' or 'cuda:1'.")
    return Device(match[1], int(match[2] or 0))
