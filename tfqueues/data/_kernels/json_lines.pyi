from collections.abc import Callable
from typing import Any, Literal

def count_line_breaks(data: bytes) -> int: ...
def parse_lines(
    data: bytes,
    max_depth: int,
    decode_json: Callable[[bytes], Any],
    convert_row: Callable[[dict[str, Any]], dict[str, Any]] | Literal[False],
) -> tuple[list[dict[str, Any]], list[tuple[int, int, int, int, int]]]: ...
