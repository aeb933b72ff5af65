"""TransferQueue on the loopback Ray cluster, and its cycle of put, read, update, read and clear."""

import gc
import os
import socket
import sys
from contextlib import contextmanager
from unittest import mock

from support.ray_cluster import start_loopback_cluster


def get_loopback_port(ip):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def start_transfer_queue():
    """Start Ray, and yield a client of a TransferQueue whose storage is on the node "far"."""
    # With its default of 8 threads, it logs a warning in each call on a smaller machine.
    environment = dict.fromkeys(["TQ_NUM_THREADS", "TQ_CLIENT_ZMQ_IO_THREADS"], str(os.cpu_count()))
    with mock.patch.dict(os.environ, environment), start_loopback_cluster():
        import ray
        import transfer_queue
        from omegaconf import OmegaConf

        storage = {"num_data_storage_units": 1, "required_node_resource": "far"}
        # TransferQueue finds a free port by binding to all interfaces. Ray sends the actors'
        # classes by value, with the globals that they use.
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        with (
            mock.patch("transfer_queue.controller.get_free_port", get_loopback_port),
            mock.patch("transfer_queue.storage.simple_storage.get_free_port", get_loopback_port),
        ):
            config = transfer_queue.init(OmegaConf.create({"backend": {"SimpleStorage": storage}}))
        gc.freeze()  # Otherwise the collection before each round takes longer than the round.
        try:
            assert config.controller.zmq_info.ip == "127.0.0.1"
            yield transfer_queue.get_client()
        finally:
            transfer_queue.close()


def make_transfer_queue_cycle(client, columns):
    """Return a function that runs one cycle. Converting the input is not part of it.

    The rows are lists of arrays, which are faster than the nested tensors of its tutorials.
    """
    import torch
    from tensordict import NonTensorStack, TensorDict

    row_count, names = len(columns["response"]), list(columns)
    rows = TensorDict({name: NonTensorStack(*columns[name]) for name in names}, row_count)
    rewards = TensorDict({"reward": torch.ones(row_count)}, row_count)

    def run_cycle():
        client.put(rows, partition_id="samples")
        metadata = client.get_meta(names, row_count, "samples", task_name="score")
        assert len(client.get_data(metadata)) == row_count
        client.put(rewards, metadata)
        metadata = client.get_meta([*names, "reward"], row_count, "samples", task_name="train")
        assert len(client.get_data(metadata)) == row_count
        client.clear_samples(metadata)

    return run_cycle
