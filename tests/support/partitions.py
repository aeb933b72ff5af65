"""The test files of each parallel worker, for `--dist each`.

With a dynamic schedule, every worker would import TensorFlow and start a Ray cluster, and each
fork would copy TensorFlow's page tables. A fixed order also makes failures reproducible.
"""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[1]
# The longest matching path selects the partition, and the last one has all other files. Keep their
# durations about equal.
PARTITIONS = (
    # TensorFlow and JAX.
    (
        "array_ops",
        "async_",
        "checkpoints",
        "data/test_record_datasets.py",
        "documentation/test_examples.py",
        "observe",
        "queues/test_construction.py",
        "queues/test_values.py",
        "records",
        "runners/test_thread_settings.py",
        "sessions",
        "tensorflow_parity",
    ),
    ("contract", "queues", "resources", "samples"),
    ("data/test_csv.py", "distribution", "documentation", "remote", "runners", "soak"),
    (".",),
)
# One more worker runs the tests of these paths that need Ray. They mostly wait for its processes.
RAY_PATHS = (
    "contract",
    "data/test_read_ahead.py",
    "observe",
    "queues",
    "remote",
    "resources",
    "samples",
)
WORKER_COUNT = len(PARTITIONS) + 1


def get_worker_id(path, needs_ray):
    """Return the ID of the worker that runs a test of the file at `path`."""
    if needs_ray and any(path.is_relative_to(TESTS_DIRECTORY / prefix) for prefix in RAY_PATHS):
        return f"gw{len(PARTITIONS)}"
    _, index = max(
        (len(Path(prefix).parts), index)
        for index, prefixes in enumerate(PARTITIONS)
        for prefix in prefixes
        if path.is_relative_to(TESTS_DIRECTORY / prefix)
    )
    return f"gw{index}"
