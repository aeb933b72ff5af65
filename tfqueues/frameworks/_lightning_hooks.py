"""The hooks that resume loaders under Lightning, for both of the packages that distribute it.

Lightning stores only the state of rank 0, takes it after prefetching a batch, and loads it only for
some checkpoints. It has no hook between creating a loader and starting its iterator, so these hooks
use the private attributes of the trainer's fit loop.
"""

import copy
import warnings
from collections import UserDict
from functools import partial
from typing import Any

import torch

from tfqueues._specs.tree import copy_arrays, copy_leaf
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.frameworks._loaders import get_loader_classes, set_sampler_epoch
from tfqueues.frameworks._random_states import get_random_states, set_random_states

_CHECKPOINT_KEY = "tfqueues.frameworks.lightning/1"
# The batch in the current step, and the one that Lightning prefetches.
_MAX_PENDING_BATCHES = 2

# What one rank stores in a checkpoint.
RankState = dict[str, Any]


class ResumeHooks:
    """The methods of `ResumeCallback`."""

    def __init__(self) -> None:
        self._epoch = -1
        self._loaded_state: RankState | None = None
        # From a loaded checkpoint until the first batch, or from the end of training.
        self._frozen_state: RankState | None = None
        self._starts_new_epoch = False
        # By loader index: the latest step's batch from each `Loader` that cannot read it again.
        self._step_batches: dict[int, Any] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Arrange for `_prepare_loaders` to run whenever Lightning has created the loaders."""
        if stage == "fit":
            self._loaded_state, self._frozen_state, self._starts_new_epoch = None, None, False
            trainer.fit_loop._load_combined_loader_states = partial(self._prepare_loaders, trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Stop keeping the batch of each step."""
        vars(trainer.precision_plugin).pop("convert_input", None)
        self._step_batches = {}

    def _keep_step_batches(self, trainer: Any, batch: Any) -> Any:
        """Replace `convert_input`, which is the first code that receives a fetched batch."""
        if trainer.training:
            parts = trainer.fit_loop._combined_loader._spec.flatten_up_to(batch)
            copy_part = partial(_copy_step_input, _copies_host_tensors(trainer))
            self._step_batches = {
                index: copy_arrays(parts[index], copy_part)
                for index, loader in _get_own_loaders(trainer.fit_loop).items()
                if _reads_iterable(loader)
            }
        return type(trainer.precision_plugin).convert_input(trainer.precision_plugin, batch)

    def _prepare_loaders(self, trainer: Any) -> None:
        fit_loop = trainer.fit_loop
        loaders = _get_own_loaders(fit_loop)
        for loader in filter(_is_data_loader, loaders.values()):
            loader._tracker.max_pending_count = _MAX_PENDING_BATCHES
        if any(map(_reads_iterable, loaders.values())):
            trainer.precision_plugin.convert_input = partial(self._keep_step_batches, trainer)
        if loaders:
            combined_loader = fit_loop._combined_loader
            combined_loader._state_dicts = partial(_list_states, combined_loader.flattened)
        state, self._loaded_state = self._loaded_state, None
        if state is None or not loaders:
            type(fit_loop)._load_combined_loader_states(fit_loop)
            return
        _load_other_loaders(fit_loop)
        epoch = fit_loop.epoch_progress.current.processed
        if state["positions"] is None and epoch >= state["next_epoch"]:
            # With `max_steps`, Lightning would end the next epoch after at most one batch.
            fit_loop._restarting = fit_loop.epoch_loop.restarting = False
        self._frozen_state = state
        self._starts_new_epoch = state["positions"] is None or not fit_loop.restarting
        _restore_rank_state(trainer, state, self._starts_new_epoch)

    def on_train_batch_start(self, trainer: Any, *args: Any) -> None:
        """Record the epoch to which the loaders' positions belong."""
        progress = trainer.fit_loop.epoch_progress
        self._epoch = progress.current.processed
        if progress.current.started == self._epoch:
            # After resuming from an epoch's last batch, Lightning does not count the next epoch as
            # started, and would take each checkpoint in its middle for one at its end.
            progress.increment_ready()
            progress.increment_started()
        self._frozen_state, self._starts_new_epoch = None, False

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Load the state again if the resumed epoch had no batches, as its iterator is dropped."""
        if self._starts_new_epoch and self._frozen_state is not None:
            _restore_rank_state(trainer, self._frozen_state, starts_new_epoch=True)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Keep the state for a checkpoint that is saved after `fit`."""
        self._frozen_state = self._get_rank_state(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Keep the state for a checkpoint that is saved after the exception."""
        self._frozen_state = self._get_rank_state(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Add the state of each rank to `checkpoint`."""
        if (state := self._get_rank_state(trainer)) is None:
            return
        states: list[RankState | None] = [None] * trainer.world_size
        states[trainer.global_rank] = state
        # After an exception, the other ranks may never join a collective.
        if (
            trainer.world_size > 1
            and torch.distributed.is_initialized()
            and not trainer.interrupted
        ):
            torch.distributed.all_gather_object(states, state)
        checkpoint[_CHECKPOINT_KEY] = states

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Keep this rank's state, or that of another rank, until the loaders exist."""
        if trainer.state.fn != "fit" or (states := checkpoint.get(_CHECKPOINT_KEY)) is None:
            return
        state = states[trainer.global_rank] if len(states) == trainer.world_size else None
        self._loaded_state = state or {**next(filter(None, states)), "random_states": None}

    def _get_rank_state(self, trainer: Any) -> RankState | None:
        """Return the state after the last batch that was trained on, or None without loaders."""
        fetcher = trainer.fit_loop._data_fetcher
        if self._frozen_state is not None or None in (fetcher, trainer.fit_loop._combined_loader):
            return self._frozen_state
        if not (loaders := _get_own_loaders(trainer.fit_loop)):
            return None
        progress = trainer.fit_loop.epoch_loop.batch_progress
        started_count = progress.current.ready
        if hasattr(fetcher, "batches"):  # This also counts a batch whose transfer raised.
            started_count = fetcher.fetched - len(fetcher.batches)
        is_finished = progress.is_last_batch and progress.current.processed >= started_count
        get_positions = partial(_get_positions, trainer.fit_loop, loaders, self._step_batches)
        return {
            "next_epoch": self._epoch + 1,
            "positions": None if is_finished else get_positions(),
            "next_epoch_states": [
                _try_get_state(loader, finished=True) for loader in loaders.values()
            ],
            "random_states": get_random_states(),
        }


def _is_data_loader(loader: Any) -> bool:
    return isinstance(loader, torch.utils.data.DataLoader)


def _reads_iterable(loader: Any) -> bool:
    """Return whether `loader` is a `Loader` whose state must contain the batches to repeat."""
    return not (_is_data_loader(loader) or loader._is_map_style)


def _copies_host_tensors(trainer: Any) -> bool:
    """Return whether the user's code receives only copies of the CPU tensors of a batch."""
    hook_names = "on_before_batch_transfer", "transfer_batch_to_device"
    owners = trainer.lightning_module, trainer.datamodule
    hooks = [getattr(owner, name) for owner in owners if owner is not None for name in hook_names]
    has_user_hook = not all(
        getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks
    )
    return trainer.strategy.root_device.type != "cpu" and not has_user_hook


def _copy_step_input(skips_host_tensors: bool, leaf: Any) -> Any:
    """Return a value that a step cannot change by modifying `leaf` in place."""
    if isinstance(leaf, UserDict):  # Such as the `BatchEncoding` of a tokenizer.
        mapping = copy.copy(leaf)
        mapping.data = copy_arrays(leaf.data, partial(_copy_step_input, skips_host_tensors))
        return mapping
    is_skipped = skips_host_tensors and isinstance(leaf, torch.Tensor) and leaf.is_cpu
    return leaf if is_skipped else copy_leaf(leaf)


def _get_own_loaders(fit_loop: Any) -> dict[int, Any]:
    """Return the training loaders of this package, by their index among all training loaders."""
    classes, loaders = get_loader_classes(), fit_loop._combined_loader.flattened
    return {index: loader for index, loader in enumerate(loaders) if isinstance(loader, classes)}


def _try_get_state(loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Return `{}` for a `Loader` that cannot resume, so that the model is saved all the same."""
    try:
        return loader._get_state(*args, **kwargs)
    except FailedPreconditionError:
        return {}


def _list_stateful_loaders(loaders: list[Any]) -> list[Any]:
    return [loader for loader in loaders if hasattr(loader, "load_state_dict")]


def _list_states(loaders: list[Any]) -> list[Any]:
    """Return the states that Lightning itself stores."""
    return [
        _try_get_state(loader) if isinstance(loader, get_loader_classes()) else loader.state_dict()
        for loader in _list_stateful_loaders(loaders)
    ]


def _get_positions(
    fit_loop: Any, loaders: dict[int, Any], step_batches: dict[int, Any]
) -> list[Any]:
    """Return the states of `loaders`, as they were before the batches that await training."""
    fetcher, spec = fit_loop._data_fetcher, fit_loop._combined_loader._spec
    if not hasattr(fetcher, "batches"):  # `training_step` reads any number of batches itself.
        return list(map(_try_get_state, loaders.values()))
    processed_count = fit_loop.epoch_loop.batch_progress.current.processed
    prefetched = [spec.flatten_up_to(batch) for batch, *_ in fetcher.batches]
    pending_count = fetcher.fetched - processed_count

    def get_position(index: int, loader: Any) -> Any:
        if _reads_iterable(loader):
            pending_batches = [batches[index] for batches in prefetched]
            if pending_count > len(prefetched) and index in step_batches:
                pending_batches.insert(0, step_batches[index])
            return _try_get_state(loader, pending_batches)
        if not _is_data_loader(loader):
            return _try_get_state(loader, [None] * pending_count)
        # Only the loader counts a read that raised, but its count restarts if it is cycled.
        read_count = max(fetcher.fetched, loader._get_position())
        return loader._get_state(max(0, read_count - processed_count))

    return [get_position(index, loader) for index, loader in loaders.items()]


def _load_other_loaders(fit_loop: Any) -> None:
    """Load Lightning's own states into the stateful loaders of other packages."""
    states, fit_loop._combined_loader_states_to_load = fit_loop._combined_loader_states_to_load, []
    stateful_loaders = _list_stateful_loaders(fit_loop._combined_loader.flattened)
    for loader, state in zip(stateful_loaders, states, strict=False):
        if fit_loop.restarting and not isinstance(loader, get_loader_classes()):
            loader.load_state_dict(state)


def _restore_rank_state(trainer: Any, state: RankState, starts_new_epoch: bool) -> None:
    loaders = list(_get_own_loaders(trainer.fit_loop).values())
    loader_states = state["next_epoch_states" if starts_new_epoch else "positions"]
    for loader, loader_state in zip(loaders, loader_states, strict=False):
        try:
            loader.load_state_dict(loader_state)
        except (FailedPreconditionError, InvalidArgumentError) as error:
            # PyTorch's class resumes with any dataset, batch size and world size.
            if not starts_new_epoch:
                warnings.warn(f"The loader restarts its epoch. {error}", stacklevel=1)
        if starts_new_epoch:
            # Lightning starts the iterator, and so the sampler, before it sets the epoch.
            set_sampler_epoch(loader, state["next_epoch"])
    if state["random_states"] is not None:
        set_random_states(state["random_states"])
