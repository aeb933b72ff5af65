"""The record of a training run, and the assertions that compare runs."""

from dataclasses import dataclass, field

SAMPLE_COUNT = 32
BATCH_SIZE = 4
EPOCH_COUNT = 3


@dataclass
class Run:
    """What one rank trained on, and the result.

    Attributes:
        batches: The sample indices of each batch.
        loader_packages: The packages of the loader classes that produced the batches.
        weights: The final parameters, flattened.
    """

    batches: list = field(default_factory=list)
    loader_packages: set = field(default_factory=set)
    weights: list = field(default_factory=list)

    def record_batch(self, indices, loader):
        self.batches.append([int(index) for index in indices])
        self.loader_packages.add(type(loader).__module__.partition(".")[0])


@dataclass
class Comparison:
    """One rank's runs: with PyTorch's class, with ours, and with ours from each checkpoint."""

    expected: Run
    actual: Run
    resumed_by_step: dict


def compare_runs(train, directory, resume_steps, **options):
    """Call `train(package, directory, resume_step, **options)` for each run of a `Comparison`."""
    return Comparison(
        train("torch", directory / "torch", None, **options),
        train("tfqueues", directory / "tfqueues", None, **options),
        {step: train("tfqueues", directory / "tfqueues", step, **options) for step in resume_steps},
    )


def assert_sharded(runs, epoch_count=EPOCH_COUNT):
    """Assert that in each epoch the ranks together train on each sample once."""
    steps_per_epoch = SAMPLE_COUNT // BATCH_SIZE // len(runs)
    assert [len(run.batches) for run in runs] == [epoch_count * steps_per_epoch] * len(runs)
    for start in range(0, epoch_count * steps_per_epoch, steps_per_epoch):
        batches = [batch for run in runs for batch in run.batches[start : start + steps_per_epoch]]
        assert sorted(index for batch in batches for index in batch) == list(range(SAMPLE_COUNT))


def assert_equivalent(comparisons, batches_per_step=1):
    """Assert that on each rank our loader equals PyTorch's, with or without an interruption."""
    for comparison in comparisons:
        expected, actual = comparison.expected, comparison.actual
        assert (expected.loader_packages, actual.loader_packages) == ({"torch"}, {"tfqueues"})
        assert actual.batches == expected.batches
        assert actual.weights == expected.weights == comparisons[0].expected.weights
        for step, resumed in comparison.resumed_by_step.items():
            assert resumed.loader_packages == {"tfqueues"}, step
            assert resumed.batches == actual.batches[step * batches_per_step :], step
            assert resumed.weights == actual.weights, step


def assert_sharded_and_equivalent(comparisons, batches_per_step=1):
    assert_sharded([comparison.actual for comparison in comparisons])
    assert_equivalent(comparisons, batches_per_step)
