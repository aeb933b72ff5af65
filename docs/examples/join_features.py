"""Join image and text features that arrive out of order, while some captions never arrive."""

import threading

import numpy as np

import tfqueues as tfq

ITEM_COUNT = 1000
IMAGE, TEXT = 0, 1
MISSING_CAPTIONS = {17, 400, 999}

rng = np.random.default_rng(0)
images = rng.normal(size=(ITEM_COUNT, 64)).astype("float32")
texts = rng.normal(size=(ITEM_COUNT, 16)).astype("float32")


def insert_features(barrier, component, features, order):
    for chunk in np.array_split(order, 50):
        barrier.insert_many(component, [str(item) for item in chunk], features[chunk])


def run_encoders(barrier, expired):
    captioned = [item for item in rng.permutation(ITEM_COUNT) if item not in MISSING_CAPTIONS]
    jobs = [(IMAGE, images, rng.permutation(ITEM_COUNT)), (TEXT, texts, captioned)]
    encoders = [threading.Thread(target=insert_features, args=(barrier, *job)) for job in jobs]
    with barrier:
        for encoder in encoders:
            encoder.start()
        for encoder in encoders:
            encoder.join()
        # A service would call this periodically, with the longest delay that it expects.
        expired.extend(barrier.expire(older_than=0))


def main():
    barrier = tfq.Barrier(["float32", "float32"], [(64,), (16,)], max_incomplete=ITEM_COUNT)
    joined, expired = [], []
    producer = threading.Thread(target=run_encoders, args=(barrier, expired))
    producer.start()
    while True:
        try:
            _, keys, (image, text) = barrier.take_many(32, allow_small_batch=True)
        except tfq.errors.OutOfRangeError:
            break
        items = [int(key) for key in keys]
        assert np.array_equal(image, images[items])
        assert np.array_equal(text, texts[items])
        joined += items
    producer.join()

    assert sorted(joined) == sorted(set(range(ITEM_COUNT)) - MISSING_CAPTIONS)
    assert {int(entry.key) for entry in expired} == MISSING_CAPTIONS
    print(f"Joined {len(joined)} items; {len(expired)} images had no caption.")


if __name__ == "__main__":
    main()
