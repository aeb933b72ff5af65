"""The framework adapters on small samples, where their overhead for each batch shows."""

from functools import partial

import numpy as np
import pytest

from tfqueues.data import Dataset

BATCH_SIZE = 64
SAMPLE_COUNT = 300 * BATCH_SIZE
FEATURES = np.random.default_rng(0).normal(size=(SAMPLE_COUNT, 32)).astype("float32")
LABELS = FEATURES.sum(axis=1)
ROUNDS = 3
pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:`shuffle=True`")


@pytest.mark.parametrize("name", ["tfqueues", "Accelerator"])
@pytest.mark.parametrize("worker_count", [0, 2])
def test_accelerate(measure_throughput, worker_count, name):
    module_name = "tfqueues.frameworks.accelerate" if name == "tfqueues" else "accelerate"
    accelerator_class = pytest.importorskip(module_name).Accelerator
    torch = pytest.importorskip("torch")
    # Hugging Face's Trainer selects this sampler.
    configuration = pytest.importorskip("accelerate").DataLoaderConfiguration(
        use_seedable_sampler=True
    )
    dataset = torch.utils.data.TensorDataset(torch.tensor(FEATURES), torch.tensor(LABELS))
    loader = torch.utils.data.DataLoader(dataset, BATCH_SIZE, True, num_workers=worker_count)
    loader = accelerator_class(cpu=True, dataloader_config=configuration).prepare(loader)

    def run_epoch():
        assert sum(len(labels) for _, labels in loader) == SAMPLE_COUNT

    workload = f"a prepared loader, {worker_count} workers"
    measure_throughput(workload, name, lambda: run_epoch, SAMPLE_COUNT, 1, ROUNDS)


@pytest.mark.parametrize("name", ["tfqueues", "tf.data", "arrays"])
def test_keras(measure_throughput, name):
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    from tfqueues.frameworks.keras import DataAdapter

    model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    if name == "arrays":
        arguments = FEATURES, LABELS, BATCH_SIZE
    else:
        dataset_class = Dataset if name == "tfqueues" else tf.data.Dataset
        dataset = dataset_class.from_tensor_slices((FEATURES, LABELS))
        dataset = dataset.shuffle(SAMPLE_COUNT).batch(BATCH_SIZE)
        arguments = [DataAdapter(dataset) if name == "tfqueues" else dataset.prefetch(2)]
    run_epoch = partial(model.fit, *arguments, verbose=0)
    workload = f"Keras's fit of a linear model, backend {keras.backend.backend()}"
    measure_throughput(workload, name, lambda: run_epoch, SAMPLE_COUNT, None, ROUNDS)
