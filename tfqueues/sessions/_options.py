"""The `Session` options that select a model's inputs, outputs and entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfqueues.errors import InvalidArgumentError


@dataclass(frozen=True)
class ModelOptions:
    """The `Session` arguments with the same names. None means that one was not passed."""

    feeds: Any
    fetches: Any
    signature: str | None

    def check_supported(self, step_description: str, *supported_names: str) -> None:
        """Raise `InvalidArgumentError` if an option outside `supported_names` was passed."""
        for name, value in vars(self).items():
            if value is not None and name not in supported_names:
                raise InvalidArgumentError(f"{name}= is not supported for {step_description}.")


def bind_inputs(feeds: Any, args: Sequence[Any], kwargs: dict[Any, Any]) -> dict[Any, Any]:
    """Return the values of a batch, keyed by the model inputs that `feeds` assigns to them."""
    if isinstance(feeds, Mapping):
        if kwargs.keys() != feeds.keys():
            actual = f"the keys {list(kwargs)}" if kwargs else f"{len(args)} positional values"
            raise InvalidArgumentError(
                f"feeds= has the keys {list(feeds)}; the batch has {actual}."
            )
        return {feeds[key]: value for key, value in kwargs.items()}
    if feeds is None and args:
        raise InvalidArgumentError(
            f"The batch has {len(args)} positional values. Pass feeds= to assign them to the "
            "model's inputs, or pass a dict that is keyed by input name."
        )
    if feeds is None or kwargs:
        return kwargs
    names = feeds if isinstance(feeds, list | tuple) else [feeds]
    if len(args) != len(names):
        raise InvalidArgumentError(f"The inputs are {names}; the batch has {len(args)} values.")
    return dict(zip(names, args, strict=True))


def check_names(names: Sequence[Any], known_names: Sequence[str], category: str) -> None:
    """Raise `InvalidArgumentError` unless all `names` are known. `category` is such as "input"."""
    for name in names:
        if name not in known_names:
            raise InvalidArgumentError(
                f"The model has no {category} {name!r}; expected one of {list(known_names)}."
            )
