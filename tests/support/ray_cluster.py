"""A real multi-node Ray cluster on loopback, which contacts no other address."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil

from tfqueues._transport.pickling import Encoder
from tfqueues.remote._client.factory import make_handle
from tfqueues.remote._ray._cluster import encode_payload
from tfqueues.remote._ray._lifecycle import wait_for_results

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Makes 127.0.0.1 the node's address. Ray would look for its route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # These settings detect a killed node within seconds.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


def get_node_options(name):
    return {"resources": {name: 0.001}}


def uses_local_socket(handle):
    """Return whether this process reaches the handle's actor by its Unix socket."""
    return handle._endpoint.get_connection().stream.parser.arena is not None


class LoopbackCluster:
    def __init__(self, cluster):
        self._cluster = cluster
        self._nodes = {}

    def add(self, name):
        """Add a node. `get_node_options(name)` schedules a task or an actor on it."""
        self._nodes[name] = self._cluster.add_node(
            node_ip_address="127.0.0.1",
            num_cpus=4,
            num_gpus=0,
            # Ray would ask the cloud's metadata server about any TPU that it found.
            resources={name: 1, "TPU": 0},
            object_store_memory=500 << 20,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
        )

    def kill(self, name):
        node = self._nodes.pop(name)
        [raylet] = node.all_processes["raylet"]
        workers = psutil.Process(raylet.process.pid).children(recursive=True)
        raylet.process.kill()
        _kill_processes(workers)
        self._cluster.remove_node(node, allow_graceful=False)

    def kill_all_nodes(self):
        for name in reversed(list(self._nodes)):
            self.kill(name)


def _kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def block_tcp_port(handle):
    """Make this process's first connection to the handle's actor find its port unreachable."""
    address = handle._endpoint.address
    with socket.socket() as closed_port:  # A socket that does not listen refuses connections.
        closed_port.bind(("127.0.0.1", 0))
        handle._endpoint.address = address._replace(
            tcp_address=replace(address.tcp_address, port=closed_port.getsockname()[1])
        )
        yield handle


def _make_tls_environment(directory):
    """Create a self-signed certificate, and return the variables that make Ray use it."""
    certificate_path, key_path = f"{directory}/tls.crt", f"{directory}/tls.key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext"
    names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
    subprocess.run(
        [*command.split(), names, "-out", certificate_path, "-keyout", key_path],
        check=True,
        capture_output=True,
    )
    return {
        "RAY_USE_TLS": "1",
        "RAY_TLS_CA_CERT": certificate_path,
        "RAY_TLS_SERVER_CERT": certificate_path,
        "RAY_TLS_SERVER_KEY": key_path,
    }


@contextmanager
def start_loopback_cluster(uses_tls=False):
    """Yield a cluster in which this process is a driver on the node "near".

    In a subprocess, `ray.init()` joins this cluster.
    """
    with ExitStack() as stack:
        # The path must be short, because Unix socket paths are limited to 107 bytes.
        temporary_directory = stack.enter_context(
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        )
        paths = [
            str(Path(__file__).parents[1]),
            *os.environ.get("PYTHONPATH", "").split(os.pathsep),
        ]
        environment = ENVIRONMENT | {
            "RAY_TMPDIR": temporary_directory,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        environment |= _make_tls_environment(temporary_directory) if uses_tls else {}
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(mock.patch.object(sys, "excepthook", sys.excepthook))
        import ray
        from ray.cluster_utils import Cluster

        # In case Ray was imported before the environment was set.
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # The API server probes cloud metadata addresses even if the dashboard and usage statistics
        # are disabled.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        nodes = Cluster()
        stack.callback(nodes.shutdown)
        cluster = LoopbackCluster(nodes)
        stack.callback(cluster.kill_all_nodes)
        cluster.add("near")
        cluster.add("far")
        os.environ["RAY_ADDRESS"] = nodes.address
        stack.callback(ray.shutdown)
        ray.init(nodes.address, log_to_driver=False)
        yield cluster


class HostedResourceFactory:
    """Replaces a resource class, and creates its instances in an actor that is already running."""

    def __init__(self, resource_class, endpoint):
        self._resource_class, self._endpoint = resource_class, endpoint

    def __call__(self, *args, **kwargs):
        declaration = encode_payload(Encoder().encode((self._resource_class, args, kwargs, 1)))
        [description] = wait_for_results(
            [self._endpoint.actor.create_resource.remote(declaration, None)], 60
        )
        return make_handle(self._endpoint, description)

    def __getattr__(self, name):
        return HostedResourceFactory(getattr(self._resource_class, name), self._endpoint)
