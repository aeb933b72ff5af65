"""The `tfrecord` baseline. It needs its own process: its protos conflict with TensorFlow's."""

import itertools

import numpy as np


def count_in_batches(path, compression, batch_size, parses):
    from tfrecord import reader

    if parses:
        feature_types = {"x": "float", "label": "int", "data": "byte"}
        rows = reader.example_loader(path, None, feature_types, compression_type=compression)
    else:
        # The iterator reuses its buffer, so each record is copied.
        rows = map(bytes, reader.tfrecord_iterator(path, compression_type=compression))
    dtypes, count = {"x": None, "label": None, "data": object}, 0
    while batch_rows := list(itertools.islice(rows, batch_size)):
        if parses:
            batch = {
                name: np.array([row[name] for row in batch_rows], dtypes[name]) for name in dtypes
            }
        count += len(batch["label"] if parses else np.array(batch_rows, object))
    return count
