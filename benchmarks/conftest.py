"""Times each implementation with pytest-benchmark, and prints tfqueues' ratio to each baseline."""

import gc
import statistics
from collections import defaultdict
from pathlib import Path

import pytest

from benchmarks.harness.results_page import record_results

ROUNDS = 9


class FileResults:
    """The measurements of one benchmark file."""

    def __init__(self):
        self.rates = defaultdict(lambda: defaultdict(list))
        self.targets = {}
        self.remarks = []

    def format_lines(self):
        """Yield the Markdown lines of the table of rates, followed by the remarks."""
        rows = []
        for workload, samples_by_name in sorted(self.rates.items()):
            rates = {name: statistics.median(samples) for name, samples in samples_by_name.items()}
            tfqueues_rate = rates.pop("tfqueues", None)
            if not tfqueues_rate:
                continue
            for name, rate in rates.items():
                target, ratio = self.targets[workload, name], tfqueues_rate / rate
                status = f"{target:g}{'' if ratio >= target else ', missed'}" if target else ""
                cells = workload, format_rate(tfqueues_rate), name, format_rate(rate)
                rows.append(f"| {' | '.join(cells)} | {ratio:.2f} | {status} |")
        if rows:
            yield "| Work | tfqueues | Peer | Peer's rate | Ratio | Target |"
            yield "|---|--:|---|--:|--:|---|"
            yield from rows
            yield ""
        for remark in self.remarks:
            yield remark if remark.lstrip().startswith("|") else f"- {remark}"


results_by_path = defaultdict(FileResults)


def format_rate(rate):
    if rate >= 1e6:
        return f"{rate / 1e6:.2f} M"
    return f"{rate / 1e3:.1f} k" if rate >= 1e3 else f"{rate:.0f}"


def get_file_results(request):
    return results_by_path[request.path.relative_to(Path(__file__).parent).as_posix()]


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="rewrite the tables in docs/benchmarks")


@pytest.fixture
def measure_throughput(benchmark, request):
    """Return a function that measures one implementation, in elements per second."""
    results = get_file_results(request)

    def measure(workload, name, prepare, count, target=None, rounds=ROUNDS):
        """Time the function that `prepare()` returns, and store the rate of the median round.

        Repeated measurements of one `workload` and `name` are combined by their median. Alternate
        implementations with similar rates, so that a temporary slowdown affects all of them.

        Args:
            workload: The row label, or a list of labels if a baseline applies to several rows.
            name: The name of the implementation: "tfqueues" or a baseline.
            prepare: Returns the function that runs one round. `prepare` itself is not timed.
            count: The number of elements in one round.
            target: The minimum ratio of tfqueues' rate to the rate of this implementation, or a
                dict of the ratio for each label.
            rounds: The number of timed rounds, after one warm-up round.
        """

        def set_up_round():
            gc.collect()
            return (prepare(),), {}

        labels = [workload] if isinstance(workload, str) else workload
        benchmark.group = labels[0]
        benchmark.pedantic(lambda run: run(), setup=set_up_round, rounds=rounds, warmup_rounds=1)
        if benchmark.disabled:
            return
        for label in labels:
            results.rates[label][name].append(count / benchmark.stats["median"])
            results.targets[label, name] = target[label] if isinstance(target, dict) else target

    return measure


@pytest.fixture
def add_remark(request):
    """Return a function that adds a sentence or a Markdown table row to the file's results."""
    return get_file_results(request).remarks.append


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    for path, results in results_by_path.items():
        lines = list(results.format_lines())
        terminalreporter.section(f"{path}: elements per second, at the median round")
        for line in lines:
            terminalreporter.write_line(line)
        if lines and config.getoption("record") and exitstatus == pytest.ExitCode.OK:
            record_results(path, lines)
