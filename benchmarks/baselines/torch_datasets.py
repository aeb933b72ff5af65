"""Ordinary PyTorch datasets, which every loader reads unchanged."""

import numpy as np
import torch
from torch.utils import data

IMAGE_SHAPE = 3, 224, 224


class SmallTensors(data.Dataset):
    def __init__(self, length):
        self.features, self.labels = torch.randn(length, 32), torch.arange(length)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index], self.labels[index]


def make_tensor_dataset(length):
    return data.TensorDataset(torch.randn(length, 32), torch.arange(length))


class FloatImages(data.Dataset):
    """Images of 600 KB: views of a few stored ones, or a new tensor for each item."""

    def __init__(self, length, makes_new_tensors):
        self.length, self.makes_new_tensors = length, makes_new_tensors
        self.images = torch.randn(16, *IMAGE_SHAPE)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = self.images[index % len(self.images)]
        return image * 0.5 if self.makes_new_tensors else image, index


class PurePython(data.Dataset):
    """Holds the GIL for each item, as tokenizing in Python does."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        words = f"sample number {index} of a pure Python dataset ".split() * 4
        return torch.tensor([sum(map(ord, word)) / 1000 for word in words]), index


def make_token_dataset(length, has_equal_lengths):
    """Return a Hugging Face dataset of tensors of 128 tokens, or of lists of 32 to 256 tokens."""
    import datasets

    rng = np.random.default_rng(0)
    lengths = np.full(length, 128) if has_equal_lengths else rng.integers(32, 257, length)
    tokens = np.split(
        rng.integers(50_000, size=lengths.sum(), dtype=np.int32), lengths.cumsum()[:-1]
    )
    columns = {
        "input_ids": tokens,
        "attention_mask": [np.ones(count, np.int8) for count in lengths],
        "label": rng.integers(2, size=length),
    }
    dataset = datasets.Dataset.from_dict(columns)
    return dataset.with_format("torch") if has_equal_lengths else dataset


def make_tokenizer():
    """Return a tokenizer with the special tokens that the collators of Transformers need."""
    import tokenizers
    import transformers

    model = tokenizers.models.WordLevel({"[PAD]": 0, "[MASK]": 1, "[UNK]": 2}, "[UNK]")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="[PAD]", mask_token="[MASK]"
    )


def pad_tokens(items):
    length = max(len(item["input_ids"]) for item in items)
    batch = {
        name: torch.tensor([item[name] + [0] * (length - len(item[name])) for item in items])
        for name in ("input_ids", "attention_mask")
    }
    return batch | {"label": torch.tensor([item["label"] for item in items])}
