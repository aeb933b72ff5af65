"""The region of an image that becomes the output, with the geometry of torchvision's transforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_ATTEMPT_COUNT = 10
RANDOM_WORD_COUNT = 2 * _ATTEMPT_COUNT + 2
"""The number of random 32-bit integers that `select_box` takes."""
_WORD_RANGE = 2**32


class Box(NamedTuple):
    """A region of an upright image, in pixels. Its edges may be fractional."""

    top: float
    left: float
    height: float
    width: float


@dataclass(frozen=True)
class CenterCrop:
    """The region that `Resize(resize)` followed by `CenterCrop(size)` shows."""

    size: tuple[int, int]
    resize: int | None
    """The length of the shorter side after resizing. None is the least that covers `size`."""

    blends_edges = True
    """Whether the pixels around the box contribute to the output, as the resize comes first."""

    def select_box(self, height: int, width: int, random_words: Sequence[int]) -> Box:
        output_height, output_width = self.size
        if self.resize is not None:
            numerator, denominator = self.resize, min(height, width)
        elif output_height * width >= output_width * height:
            numerator, denominator = output_height, height
        else:
            numerator, denominator = output_width, width
        resized_height = numerator * height // denominator
        resized_width = numerator * width // denominator
        return Box(
            round((resized_height - output_height) / 2) * height / resized_height,
            round((resized_width - output_width) / 2) * width / resized_width,
            output_height * height / resized_height,
            output_width * width / resized_width,
        )


@dataclass(frozen=True)
class RandomCrop:
    """The region that `RandomResizedCrop` selects."""

    scale: tuple[float, float]
    """The range of the region's area, as a fraction of the image's area."""
    ratio: tuple[float, float]
    """The range of the region's width divided by its height."""

    blends_edges = False

    def select_box(self, height: int, width: int, random_words: Sequence[int]) -> Box:
        (min_scale, max_scale), (min_ratio, max_ratio) = self.scale, self.ratio
        for index in range(2, RANDOM_WORD_COUNT, 2):
            scale = min_scale + (max_scale - min_scale) * random_words[index] / _WORD_RANGE
            ratio = min_ratio * (max_ratio / min_ratio) ** (random_words[index + 1] / _WORD_RANGE)
            area = scale * height * width
            box_height, box_width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < box_height <= height and 0 < box_width <= width:
                top = random_words[0] * (height - box_height + 1) // _WORD_RANGE
                left = random_words[1] * (width - box_width + 1) // _WORD_RANGE
                return Box(top, left, box_height, box_width)
        # No attempt fits, so use the largest central region whose ratio is in range.
        box_height = max(1, min(height, round(width / min_ratio)))
        box_width = max(1, min(width, round(height * max_ratio)))
        return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)
