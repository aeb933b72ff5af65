"""A Keras model that records the samples it trains on. Feature 0 of a sample is its index."""

from contextlib import suppress

import keras
import numpy as np

from frameworks.runs import BATCH_SIZE, EPOCH_COUNT, SAMPLE_COUNT, Run
from tfqueues.frameworks.keras import BackupAndRestore

NOISE = np.random.default_rng(0).normal(size=(SAMPLE_COUNT, 2))
FEATURES = np.column_stack([np.arange(SAMPLE_COUNT), NOISE]).astype("float32")
LABELS = NOISE.sum(axis=1, keepdims=True).astype("float32")


class PreemptionError(Exception):
    pass


class Regressor(keras.Model):
    def __init__(self):
        super().__init__()
        self.dropout, self.dense = keras.layers.Dropout(0.25, seed=0), keras.layers.Dense(1)
        self.indices = self.add_weight((BATCH_SIZE,), "zeros", trainable=False)

    def call(self, features, training=False):
        if training:
            self.indices.assign(features[:, 0])
        return self.dense(self.dropout(features[:, 1:], training=training))


class Recorder(keras.callbacks.Callback):
    """Records the last batch of each execution, and fails after `failing_step` executions."""

    def __init__(self, loader, failing_step):
        super().__init__()
        self.run, self.loader, self.failing_step = Run(), loader, failing_step

    def on_train_batch_end(self, batch, logs=None):
        self.run.record_batch(keras.ops.convert_to_numpy(self.model.indices), self.loader)

    def on_train_batch_begin(self, batch, logs=None):
        if len(self.run.batches) == self.failing_step:
            raise PreemptionError


def make_model(steps_per_execution=1):
    keras.utils.set_random_seed(0)
    model = Regressor()
    model(FEATURES[:BATCH_SIZE])
    optimizer = keras.optimizers.SGD(0.02, momentum=0.9)
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution, jit_compile=False)
    return model


def fit_model(model, data, loader=None, directory=None, failing_step=None, save_freq=1, **options):
    """Return the `Run`. With `directory`, it starts from the backup there, and writes backups."""
    recorder = Recorder(loader, failing_step)
    callbacks = [recorder, *([BackupAndRestore(directory, data, save_freq)] if directory else [])]
    with suppress(PreemptionError):
        model.fit(data, verbose=0, callbacks=callbacks, **{"epochs": EPOCH_COUNT, **options})
    weights = map(keras.ops.convert_to_numpy, model.trainable_weights)
    recorder.run.weights = np.concatenate([np.ravel(array) for array in weights]).tolist()
    return recorder.run
