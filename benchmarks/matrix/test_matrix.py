"""Each resource through each interface against a baseline, on inputs unique to this file."""

import operator
import statistics
import sys
from functools import partial
from itertools import product

import numpy as np
import pytest

from benchmarks.harness import results_page
from benchmarks.matrix import drivers, queue_workloads, resource_workloads
from benchmarks.matrix.queue_workloads import QUEUE_WORKLOADS
from benchmarks.matrix.resource_workloads import RESOURCE_WORKLOADS

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")
SHAPES = {"small": (3, 5), "medium": (48, 50), "large": (300, 333)}
RAY_NODES = {"Ray, one node": "near", "Ray, two nodes": "far"}
INTERFACES = "blocking", "asyncio", "trio", "process", *RAY_NODES
ROUND_SECONDS, ROUNDS = 0.05, 3
LONG_ROUND_SECONDS = 0.4
MEAN_TARGET, MIN_TARGET = 3, 1
ratios = {}


def calibrate_amount(implementation, round_seconds):
    """Return the amount of work for one round, and the seconds of a round with that amount."""
    amount, seconds = 1, implementation(1)
    if round_seconds / 2 <= seconds:
        seconds = implementation(1)  # The first call may have been slow only because it was first.
    while seconds < round_seconds / 2:
        amount = int(amount * min(max(round_seconds / seconds, 2), 30))
        seconds = implementation(amount)
    return amount, seconds


def measure_speedup(implementations, round_seconds):
    """Return the speedup. Rounds alternate, so that a temporary slowdown affects both rates."""
    amounts, first_round = zip(
        *(calibrate_amount(implementation, round_seconds) for implementation in implementations),
        strict=True,
    )
    later_rounds = [list(map(operator.call, implementations, amounts)) for _ in range(ROUNDS - 1)]
    tfqueues_seconds, baseline_seconds = np.median([first_round, *later_rounds], axis=0) / amounts
    return baseline_seconds / tfqueues_seconds


@pytest.fixture(scope="module")
def ray_drivers():
    from support.ray_cluster import start_loopback_cluster

    with start_loopback_cluster():
        import ray

        for module in resource_workloads, queue_workloads, drivers:
            ray.cloudpickle.register_pickle_by_value(module)
            sys.modules["cloudpickle"].register_pickle_by_value(module)
        yield {interface: drivers.RayDriver(ray, node) for interface, node in RAY_NODES.items()}


@pytest.mark.parametrize(
    ("interface", "workload"), list(product(INTERFACES, QUEUE_WORKLOADS | RESOURCE_WORKLOADS))
)
def test_cells(request, interface, workload):
    if interface in RAY_NODES:
        ray = request.getfixturevalue("ray_drivers")[interface]
        queue_driver, resource_driver = (
            ray.make_queue_implementations,
            ray.make_resource_implementations,
        )
    elif interface == "process":
        queue_driver, resource_driver = (
            drivers.make_process_queue_implementations,
            drivers.make_process_resource_implementations,
        )
    else:
        backend = None if interface == "blocking" else interface
        queue_driver, resource_driver = (
            partial(drivers.make_local_queue_implementations, backend),
            partial(drivers.make_local_resource_implementations, backend),
        )
    seconds = ROUND_SECONDS
    if workload in QUEUE_WORKLOADS and interface in INTERFACES[3:]:
        seconds = LONG_ROUND_SECONDS if QUEUE_WORKLOADS[workload].is_slow_to_start else seconds
    for size, shape in SHAPES.items():
        x = np.random.default_rng(0).random(shape, np.float32)
        implementations = (
            queue_driver(QUEUE_WORKLOADS[workload], x)
            if workload in QUEUE_WORKLOADS
            else resource_driver(RESOURCE_WORKLOADS[workload], x)
        )
        ratios[workload, interface, size] = measure_speedup(implementations, seconds)


def test_summary(add_remark, request):
    def format_cell(workload, interface):
        selected_ratios = [ratios.get((workload, interface, size)) for size in SHAPES]
        return " / ".join(
            f"{ratio:.1f}" if ratio >= 1 else f"**{ratio:.2f}**"
            for ratio in selected_ratios
            if ratio
        )

    def format_mean(interface):
        selected_ratios = [ratio for key, ratio in ratios.items() if interface in (key[1], None)]
        return f"{statistics.geometric_mean(selected_ratios):.2f}" if selected_ratios else ""

    workloads = list(dict.fromkeys(workload for workload, _, _ in ratios))
    add_remark(f"| Work | {' | '.join(INTERFACES)} |\n|---|{'--:|' * len(INTERFACES)}")
    for workload in workloads:
        cells = [format_cell(workload, interface) for interface in INTERFACES]
        add_remark(f"| {workload} | {' | '.join(cells)} |")
    add_remark(f"| geometric mean | {' | '.join(map(format_mean, INTERFACES))} |\n")
    mean = format_mean(None)
    behind_count = sum(ratio < MIN_TARGET for ratio in ratios.values())
    add_remark(f"The geometric mean of all {len(ratios)} cells is {mean}; target {MEAN_TARGET}.")
    add_remark(f"{behind_count} cells are behind; target none.")
    if request.config.getoption("record"):
        draw_heatmap(workloads)


def draw_heatmap(workloads):
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    columns = [(interface, size) for interface in INTERFACES for size in SHAPES]
    grid = np.array(
        [[ratios.get((workload, *column), np.nan) for column in columns] for workload in workloads]
    )
    figure = Figure((11, 7), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(grid, cmap="RdBu", norm=LogNorm(1 / 16, 16), aspect="auto")
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_xticks(range(len(columns)), [size[0].upper() for _, size in columns])
    axes.secondary_xaxis("top").set_xticks(range(1, len(columns), 3), INTERFACES)
    axes.vlines(
        np.arange(2.5, len(columns) - 1, 3), -0.5, len(workloads) - 0.5, "white", linewidth=4
    )
    label, ticks = "tfqueues' rate over the baseline's", [1 / 4, 1, 4, 16]
    figure.colorbar(image, label=label, ticks=ticks, format="%g").minorticks_off()
    figure.savefig(results_page.PAGE_DIRECTORY.parent / "matrix.png", dpi=90)
