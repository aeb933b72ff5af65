"""The main loop of a local worker process.

Tasks arrive on one channel. Chunks arrive on the other channels, one for each `WorkerClient`.
"""

import select
import socket
from functools import partial

from tfqueues._transport.channel import Channel
from tfqueues._transport.exceptions import SerializedException, serialize_exception
from tfqueues._transport.pickling import Pickled, decode
from tfqueues.resources.queues._kernels.packing import Packer
from tfqueues.runners._processes.child import flush_output
from tfqueues.runners._processes.task import ChunkResult, TaskRunner

# The shared memory slot of a chunk channel that the results are packed into.
_RESULT_SLOT = 1


def serve_chunks(*channel_sockets: socket.socket) -> None:
    """Handle requests until the parent process disconnects."""
    _ChunkServer(*map(Channel, channel_sockets)).serve_forever()


class _ChunkServer:
    def __init__(self, task_channel: Channel, *chunk_channels: Channel) -> None:
        self._task_channel = task_channel
        self._chunk_channels = {channel.socket.fileno(): channel for channel in chunk_channels}
        self._task_number = 0
        # The runner of the current task, or the exception from unpickling that task.
        self._runner: TaskRunner | SerializedException | None = None
        self._packers: dict[Channel, Packer] = {}

    def serve_forever(self) -> None:
        poller = select.poll()
        for descriptor in self._task_channel.socket.fileno(), *self._chunk_channels:
            poller.register(descriptor, select.POLLIN)
        while True:
            descriptor, _ = poller.poll()[0]
            if channel := self._chunk_channels.get(descriptor):
                self._handle_chunk(channel)
                # Moves the channel to the end, so that the other channel's older chunk is next.
                poller.unregister(descriptor)
                poller.register(descriptor, select.POLLIN)
            else:
                self._receive_task()

    def _receive_task(self) -> None:
        message = _receive_message(self._task_channel)
        self._task_number += 1
        self._runner, self._packers = None, {}
        try:
            self._runner = runner = TaskRunner(*decode(*message))
            for channel in self._chunk_channels.values():
                self._packers[channel] = runner.make_packer(
                    partial(channel.get_memory, _RESULT_SLOT)
                )
        except Exception as error:
            error.add_note("while unpickling fn in a worker process")
            self._runner = serialize_exception(error)

    def _handle_chunk(self, channel: Channel) -> None:
        message, failure = _receive_message(channel), None
        try:
            task_number, start_index, items = decode(*message)
        except Exception as error:
            error.add_note("while unpickling an item of the source in a worker process")
            task_number, failure = 0, serialize_exception(error)
        while self._task_number < task_number:
            self._receive_task()
        runner = self._runner
        if isinstance(runner, TaskRunner) and task_number == self._task_number:
            response = runner.compute(self._packers[channel], start_index, items)
            flush_output()
            channel.send(response, not runner.task.spec.holds_objects, _RESULT_SLOT)
        else:
            # Unpickling failed, or the chunk belongs to an earlier task, whose client discards it.
            failure = runner if isinstance(runner, SerializedException) else failure
            channel.send(channel.encoder.encode(ChunkResult(None, 0, failure=failure)))


def _receive_message(channel: Channel) -> Pickled:
    message = channel.receive()
    assert isinstance(message, tuple)
    return message
