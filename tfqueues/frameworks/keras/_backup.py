"""`BackupAndRestore`: a Keras callback that resumes `fit` at the batch where it stopped."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import keras

from tfqueues._utils.arguments import as_count
from tfqueues._utils.ranks import detect_rank
from tfqueues.checkpoints import load, save
from tfqueues.data._pipeline.state_codec import decode_state, encode_state
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.frameworks._random_states import get_random_states, set_random_states
from tfqueues.frameworks.keras._adapter import DataAdapter

_FORMAT = "tfqueues.frameworks.keras.BackupAndRestore/1"
_FILE_NAME_PATTERN = re.compile(r"backup-(\d+)-rank-(\d+)-of-(\d+)\.npz")


class BackupAndRestore(keras.callbacks.Callback):  # type: ignore[misc]
    """Like Keras's callback of this name, but it also restores the position in the data.

    A backup holds the variables of the model and its optimizer, the position of `data`, and the
    states of the global random generators. If `backup_dir` has one, `fit` continues from it.

    Args:
        backup_dir: A local directory, which all ranks must share. It is created if necessary.
        data: The adapter that is passed to `fit` as `x`.
        save_freq: The number of batches between backups, or `"epoch"`. A backup is also written at
            the end of each epoch.
        delete_checkpoint: Whether to delete the backups when `fit` finishes.

    Raises:
        TypeError: `data` is not a `DataAdapter`, or `save_freq` is neither `"epoch"` nor an int.
        InvalidArgumentError: `save_freq` is less than 1.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        data: DataAdapter,
        save_freq: int | Literal["epoch"] = "epoch",
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(data, DataAdapter):
            raise TypeError(f"data must be a DataAdapter, got {type(data).__qualname__}.")
        self._directory = Path(backup_dir)
        self._data, self._epochs = data, data._epochs
        self._save_interval = None if save_freq == "epoch" else as_count(save_freq, "save_freq", 1)
        self._deletes_backups = delete_checkpoint
        self._backup_number = self._unsaved_step_count = self._epoch = 0
        # The steps of the current epoch before a resume, and since the resume or the epoch's start.
        self._resumed_step_count = self._step_count = 0

    def on_train_begin(self, logs: Any = None) -> None:
        """Restore the newest backup that every rank has written.

        Args:
            logs: Unused.

        Raises:
            FailedPreconditionError: The backups belong to another number of ranks, the model is not
                built, or the source cannot be resumed.
            InvalidArgumentError: The backup belongs to another model or pipeline.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        self._backup_number = self._find_complete_backup()
        self._unsaved_step_count = self._resumed_step_count = 0
        if self._backup_number:
            self._restore_backup(load(self._get_path(self._backup_number)))
        self._get_path(self._backup_number + 1).unlink(missing_ok=True)
        self._epochs.start_retaining()
        if not self._backup_number:
            self._epochs.state_dict()  # A source that cannot resume raises before any training.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Start counting the steps of an epoch.

        Args:
            epoch: The index of the epoch.
            logs: Unused.
        """
        self._epoch, self._step_count = epoch, 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Write a backup if `save_freq` batches have passed since the last.

        Args:
            batch: The index of the last batch that the model has trained on.
            logs: Unused.
        """
        new_step_count, self._step_count = batch + 1 - self._step_count, batch + 1
        self._epochs.release_batches(new_step_count)
        self._unsaved_step_count += new_step_count
        is_due = self._save_interval is not None and self._unsaved_step_count >= self._save_interval
        if is_due and not self._is_epoch_finished():
            self._write_backup(self._epoch, self._resumed_step_count + self._step_count)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Write a backup.

        Args:
            epoch: The index of the epoch, which `stop_training` may have ended early.
            logs: Unused.
        """
        if self._is_epoch_finished():
            self._write_backup(epoch + 1, 0)
        else:
            self._write_backup(epoch, self._resumed_step_count + self._step_count)
        self._resumed_step_count = 0

    def on_train_end(self, logs: Any = None) -> None:
        """Delete this rank's backups, if `delete_checkpoint` is true.

        Args:
            logs: Unused.
        """
        self._epochs.stop_retaining()
        self.model._initial_epoch = None
        if self._deletes_backups:
            for number in self._backup_number - 1, self._backup_number:
                self._get_path(number).unlink(missing_ok=True)

    def _is_epoch_finished(self) -> bool:
        max_step_count = self._data._steps_per_epoch
        if max_step_count and self._resumed_step_count + self._step_count >= max_step_count:
            return True
        return self._epochs.is_epoch_finished()

    def _get_path(self, number: int) -> Path:
        rank, world_size = detect_rank()
        return self._directory / f"backup-{number}-rank-{rank}-of-{world_size}.npz"

    def _find_complete_backup(self) -> int:
        """Return the highest number of a backup that has a file from each rank, or 0."""
        world_size = detect_rank().world_size
        file_counts: dict[int, int] = defaultdict(int)
        for name in os.listdir(self._directory):
            if match := _FILE_NAME_PATTERN.fullmatch(name):
                if int(match[3]) != world_size:
                    raise FailedPreconditionError(
                        f"{self._directory / name} was written by a job of {match[3]} ranks, "
                        f"but this job has {world_size}."
                    )
                file_counts[int(match[1])] += 1
        number = max((n for n in file_counts if file_counts[n] == world_size), default=0)
        if max(file_counts, default=0) > number + 1:
            raise FailedPreconditionError(
                f"{self._directory} has no recent backup from all {world_size} ranks. "
                "The ranks must share backup_dir."
            )
        return number

    def _list_variables(self) -> list[Any]:
        model = self.model
        return [*model.variables, *(model.optimizer.variables if model.optimizer else [])]

    def _write_backup(self, epoch: int, step_count: int) -> None:
        state = {
            "format": _FORMAT,
            "epoch": epoch,
            "step_count": step_count,
            "variables": list(map(keras.ops.convert_to_numpy, self._list_variables())),
            "data": encode_state(self._epochs.state_dict()),
            "random_states": get_random_states(),
        }
        save(self._get_path(self._backup_number + 1), state)
        self._backup_number += 1
        self._unsaved_step_count = 0
        # The previous backup is kept, because another rank may fail before it writes this one.
        self._get_path(self._backup_number - 2).unlink(missing_ok=True)

    def _restore_backup(self, state: dict[str, Any]) -> None:
        if state.get("format") != _FORMAT:
            raise InvalidArgumentError(
                f"The backup in {self._directory} has the format {state.get('format')!r}, "
                f"expected {_FORMAT!r}."
            )
        model = self.model
        if not model.built:
            raise FailedPreconditionError(
                f"The backup in {self._directory} needs a built model. "
                "Give the model a keras.Input, or call it on a batch before fit."
            )
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        variables = self._list_variables()
        expected_shapes = [tuple(variable.shape) for variable in variables]
        saved_shapes = [value.shape for value in state["variables"]]
        if saved_shapes != expected_shapes:
            raise InvalidArgumentError(
                f"The backup in {self._directory} belongs to another model or optimizer: "
                f"expected variables of shapes {expected_shapes}, got {saved_shapes}."
            )
        self._epochs.load_state_dict(decode_state(state["data"]))
        for variable, value in zip(variables, state["variables"], strict=True):
            variable.assign(value)
        set_random_states(state["random_states"])
        model._initial_epoch = state["epoch"]
        self._resumed_step_count = self._data._completed_step_count = state["step_count"]
