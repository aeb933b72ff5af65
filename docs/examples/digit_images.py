"""The UCI handwritten digits that scikit-learn bundles (Alpaydin and Kaynak), for the examples."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def split_digits():
    """Return (images, labels) for training, and (images, labels) for validation."""
    digits = load_digits()
    images = (digits.images / 16).astype(np.float32)
    splits = train_test_split(images, digits.target, stratify=digits.target, random_state=0)
    return tuple(splits[::2]), tuple(splits[1::2])


def augment(example, rng):
    """Shift some images by a pixel, and change the contrast."""
    image, label = example
    if rng.random() < 0.3:
        top, left = rng.integers(0, 3, 2)
        image = np.pad(image, 1)[top : top + 8, left : left + 8]
    return rng.uniform(0.7, 1.3) * image, label
