"""Keras on a `Dataset`, on any backend."""

import os
import sys

import keras
import numpy as np

import tfqueues as tfq
from frameworks.programs.keras_model import FEATURES, LABELS, fit_model, make_model
from frameworks.runs import BATCH_SIZE, EPOCH_COUNT, SAMPLE_COUNT
from tfqueues.data import Dataset
from tfqueues.frameworks.keras import BackupAndRestore, DataAdapter


def make_dataset(cardinality="known"):
    dataset = Dataset.from_tensor_slices((FEATURES, LABELS)).shuffle(SAMPLE_COUNT, seed=0)
    if cardinality == "unknown":
        dataset = dataset.filter(lambda features, label: True)
    return dataset.repeat(None if cardinality == "infinite" else 1).batch(BATCH_SIZE).prefetch(2)


def list_indices(batches):
    return [features[:, 0].astype(int).tolist() for features, _ in batches]


def compare_with_loop(cardinality):
    """Return the batches and weights of `train_on_batch` in a loop, and the run of `fit`."""
    dataset, model = make_dataset(cardinality), make_model()
    batches = [batch for _ in range(EPOCH_COUNT) for batch in dataset]
    for batch in batches:
        model.train_on_batch(*batch)
    weights = map(keras.ops.convert_to_numpy, model.trainable_weights)
    weights = np.concatenate([np.ravel(array) for array in weights]).tolist()
    run = fit_model(make_model(), DataAdapter(make_dataset(cardinality)))
    return list_indices(batches), weights, run


def validate_and_predict():
    """Return results from arrays and from datasets: the validation loss and the predictions."""
    model, rows = make_model(), Dataset.from_tensor_slices((FEATURES, LABELS))
    validation_data = DataAdapter(rows.filter(lambda features, label: True).batch(5))
    history = model.fit(
        DataAdapter(make_dataset()), epochs=2, validation_data=validation_data, verbose=0
    )
    inputs = DataAdapter(Dataset.from_tensor_slices(FEATURES).batch(5))
    return (
        (model.evaluate(FEATURES, LABELS, 5, verbose=0), model.predict(FEATURES, 5, verbose=0)),
        (history.history["val_loss"][-1], model.predict(inputs, verbose=0)),
    )


def train_on_epochs_of_lengths(batch_counts):
    """Return the run on a generator that yields the next of `batch_counts` in each iteration."""
    remaining_counts = iter(batch_counts)

    def generate_batches():
        return [(FEATURES[:BATCH_SIZE], LABELS[:BATCH_SIZE])] * next(remaining_counts)

    data = DataAdapter(Dataset.from_generator(generate_batches))
    return fit_model(make_model(), data, epochs=len(batch_counts))


def train_on_queue(step_count):
    """Return the run on the first `step_count` batches of a queue, and the remaining indices."""
    queue = tfq.FIFOQueue(SAMPLE_COUNT, ["float32"] * 2, [(3,), (1,)])
    queue.enqueue_many((FEATURES, LABELS))
    queue.close()
    data = DataAdapter(Dataset.from_queue(queue).batch(BATCH_SIZE).prefetch(2))
    run = fit_model(make_model(), data, epochs=1, steps_per_epoch=step_count)
    return run, [int(features[0]) for features, _ in queue]


def count_cached_reads():
    """Return how many samples the map before a `cache` processes in all epochs."""
    samples = []
    dataset = Dataset.from_tensor_slices((FEATURES, LABELS))
    dataset = dataset.map(lambda *sample: samples.append(sample) or sample).batch(BATCH_SIZE)
    fit_model(make_model(), DataAdapter(dataset.cache()))
    return len(samples)


def predict_lengths(lengths, steps_per_execution=1, has_signature=False):
    """Return the sum of each row of ones, for batches whose axis 1 has each of `lengths`."""
    inputs = {"tokens": keras.Input((None,))}
    model = keras.Model(inputs, keras.ops.sum(inputs["tokens"], axis=1))
    model.compile(steps_per_execution=steps_per_execution, jit_compile=False)
    batches = [{"tokens": np.ones((1, length), "float32")} for length in lengths]
    signature = None
    if has_signature:
        signature = {"tokens": sys.modules["tensorflow"].TensorSpec([None, None])}
    data = DataAdapter(Dataset.from_list(batches), output_signature=signature)
    try:
        return model.predict(data, verbose=0).tolist()
    except Exception as error:
        return str(error)


def resume(directory, cardinality, failing_step, steps_per_execution=1, **options):
    """Return the runs without a failure, up to it, and after it, and the files that remain."""
    runs = [
        fit_model(
            make_model(steps_per_execution),
            DataAdapter(make_dataset(cardinality)),
            None,
            backup_directory,
            step,
            **options,
        )
        for backup_directory, step in ((None, None), (directory, failing_step), (directory, None))
    ]
    return runs, os.listdir(directory)


def resume_with_same_objects(directory, failing_step):
    """Return the runs as `resume` does, for a notebook in which `fit` is interrupted."""
    model, data = make_model(), DataAdapter(make_dataset())
    runs = [fit_model(model, data, None, directory, step) for step in (failing_step, None)]
    return fit_model(make_model(), DataAdapter(make_dataset())), *runs


def collect_error_messages(directory):
    """Return the message of the error for each kind of invalid input."""

    def fit(dataset, **options):
        make_model().fit(DataAdapter(dataset), verbose=0, **options)

    def validate_on_training_data():
        data = DataAdapter(make_dataset())
        fit_model(make_model(), data, None, directory / "shared", validation_data=data)

    def restore(model, dataset):
        data = DataAdapter(dataset)
        model.fit(data, verbose=0, callbacks=[BackupAndRestore(directory, data)])

    fit_model(make_model(), DataAdapter(make_dataset()), None, directory, failing_step=1)
    generated = Dataset.from_generator(lambda: (batch for batch in make_dataset()))
    other_model = make_model()
    other_model.compile("adam", "mse")
    calls = {
        "class_weight": lambda: fit(make_dataset(), class_weight={0: 2.0}),
        "y": lambda: fit(make_dataset(), y=LABELS),
        "scalars": lambda: fit(Dataset.range(4)),
        "list": lambda: fit([FEATURES]),
        "shared adapter": validate_on_training_data,
        "generator": lambda: fit_model(
            make_model(), DataAdapter(generated), None, directory / "generator", failing_step=0
        ),
        "other optimizer": lambda: restore(other_model, make_dataset()),
        "other pipeline": lambda: restore(make_model(), make_dataset("unknown")),
    }
    messages = {}
    for name, call in calls.items():
        try:
            call()
        except (tfq.errors.OpError, TypeError) as error:
            messages[name] = str(error)
    return messages


def is_torch_imported():
    return "torch" in sys.modules
