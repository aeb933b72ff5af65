"""Sentinel values that appear in the fields of stages."""

from typing import Any


class _RequiredSentinel:
    """The default of a required CSV column. Unpickling preserves its identity."""

    def __reduce__(self) -> str:
        return "REQUIRED"

    def __repr__(self) -> str:
        return "<object object>"  # As in the pipeline signatures of saved states.


REQUIRED: Any = _RequiredSentinel()
