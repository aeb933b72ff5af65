"""The header that identifies a resource's state dict, and its validation on loading."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tfqueues.errors import InvalidArgumentError, OpError, UnimplementedError

VERSION = 1
State = dict[str, Any]


def make_state(kind: str, declaration: Mapping[str, Any], contents: Any) -> State:
    """Wrap `contents` in a header with the resource's `kind` and its constructor settings."""
    return {"kind": kind, "version": VERSION, "declaration": {**declaration}, "contents": contents}


@contextmanager
def read_state_contents(
    state: Any, kind: str, declaration: Mapping[str, Any], display_name: str
) -> Iterator[Any]:
    """Check the header of `state` against `kind` and `declaration`, and yield the contents.

    A lookup, type or value error in the `with` block becomes an `InvalidArgumentError` that reports
    a corrupt state.
    """
    saved_kind = str(state.get("kind", "")) if isinstance(state, Mapping) else ""
    if saved_kind != kind:
        actual = (
            f"that of a {saved_kind}"
            if saved_kind
            else f"a {type(state).__name__} that is not a state"
        )
        raise InvalidArgumentError(f"{display_name}: expected the state of a {kind}, got {actual}.")
    try:
        if state["version"] > VERSION:
            raise UnimplementedError(
                f"{display_name}: the state has version {state['version']}. Upgrade tfqueues."
            )
        for setting, expected in declaration.items():
            if (saved := state["declaration"][setting]) != expected:
                raise InvalidArgumentError(
                    f"{display_name}: cannot load state: expected {setting}={expected!r}, "
                    f"got {setting}={saved!r}."
                )
        yield state["contents"]
    except OpError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{display_name}: the state is corrupt: {error!r}.") from error
