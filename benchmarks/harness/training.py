"""The models and datasets of the end-to-end training benchmarks."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

CLASS_COUNT = 16
VOCABULARY_SIZE = 8192
CHANNEL_MEANS = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
CHANNEL_DEVIATIONS = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def make_convolution(input_channels, output_channels, kernel_size, stride=1):
    return nn.Sequential(
        nn.Conv2d(
            input_channels, output_channels, kernel_size, stride, kernel_size // 2, bias=False
        ),
        nn.BatchNorm2d(output_channels),
    )


class ResidualBlock(nn.Module):
    def __init__(self, input_channels, output_channels):
        super().__init__()
        stride = output_channels // input_channels
        self.first = make_convolution(input_channels, output_channels, 3, stride)
        self.second = make_convolution(output_channels, output_channels, 3)
        self.shortcut = nn.Identity()
        if stride > 1:
            self.shortcut = make_convolution(input_channels, output_channels, 1, stride)

    def forward(self, images):
        return (self.second(self.first(images).relu_()) + self.shortcut(images)).relu_()


class ResNet18(nn.Module):
    """Returns the loss for normalized float images, or for uint8 images with channels last."""

    def __init__(self):
        super().__init__()
        channel_counts = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.layers = nn.Sequential(
            make_convolution(3, 64, 7, 2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            *map(ResidualBlock, channel_counts, channel_counts[1:]),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(512, CLASS_COUNT),
        ).to(memory_format=torch.channels_last)
        self.register_buffer("means", CHANNEL_MEANS * 255)
        self.register_buffer("deviations", CHANNEL_DEVIATIONS * 255)

    def forward(self, image, label):
        if image.dtype == torch.uint8:
            image = (image.permute(0, 3, 1, 2) - self.means) / self.deviations
        logits = self.layers(image.contiguous(memory_format=torch.channels_last))
        return functional.cross_entropy(logits, label)


class LanguageModel(nn.Module):
    """A causal transformer of 4 layers and width 256, which returns its loss."""

    def __init__(self, sequence_length, width=256):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.positions = nn.Parameter(torch.zeros(sequence_length, width))
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, 0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(width, VOCABULARY_SIZE)
        mask = nn.Transformer.generate_square_subsequent_mask(sequence_length)
        self.register_buffer("mask", mask)

    def forward(self, input_ids, labels):
        states = self.layers(self.embedding(input_ids) + self.positions, self.mask, is_causal=True)
        return functional.cross_entropy(self.head(states).flatten(0, 1), labels.flatten())


class JpegDataset(torch.utils.data.Dataset):
    """Random resized crops and flips through Pillow, as uint8 or as normalized float32."""

    def __init__(self, paths, length, crop_size, is_normalized):
        self.paths, self.length = paths, length
        self.crop_size, self.is_normalized = crop_size, is_normalized

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        path = self.paths[index % len(self.paths)]
        area, log_ratio, left, top, flip = torch.rand(5).tolist()
        with Image.open(path) as image:
            side = np.sqrt((0.08 + 0.92 * area) * image.width * image.height)
            stretch = (4 / 3) ** (log_ratio - 0.5)
            width, height = min(side * stretch, image.width), min(side / stretch, image.height)
            left, top = left * (image.width - width), top * (image.height - height)
            box = left, top, left + width, top + height
            crop = image.resize((self.crop_size,) * 2, Image.Resampling.BILINEAR, box)
        if flip < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(crop))
        if self.is_normalized:
            pixels = pixels.permute(2, 0, 1).contiguous().float().div_(255)
            pixels.sub_(CHANNEL_MEANS).div_(CHANNEL_DEVIATIONS)
        return {"image": pixels, "label": int(path.parent.name)}


class TokenDataset(torch.utils.data.Dataset):
    """Consecutive windows of a token array, with the next tokens as labels."""

    def __init__(self, length, sequence_length):
        shape = length, sequence_length + 1
        self.tokens = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=shape, dtype="uint16")

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = torch.from_numpy(self.tokens[index].astype(np.int64))
        return {"input_ids": tokens[:-1], "labels": tokens[1:]}
