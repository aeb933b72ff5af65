from typing import Any

from tfqueues._specs.conversion import Array

def decode_value(body: bytes, buffers: list[Array] | None) -> Any: ...
