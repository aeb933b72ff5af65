"""`ImageTransform`: passes one encoded image through the cache, the decoder and the resizer."""

import hashlib
import struct
from collections.abc import Hashable

from tfqueues.data._images.crops import RANDOM_WORD_COUNT, Box, CenterCrop, RandomCrop
from tfqueues.data._images.decoding import ImageShape, Pixels, open_image
from tfqueues.data._images.files import ImageFiles
from tfqueues.data._images.pixel_cache import PixelCache
from tfqueues.data._images.resizing import BoxResizer

# The words of the crop, and then one that decides the flip.
_RANDOM_WORDS = struct.Struct(f"<{RANDOM_WORD_COUNT + 1}I")


class ImageTransform:
    """Decodes, crops, resizes and flips images, on any number of threads.

    Args:
        size: The height and the width of the output.
        crop: Selects the region of each image.
        flip: Whether to mirror half of the images.
        max_pixels: The largest pixel count of an input image.
        cache: The cache of decoded images, or None.
        files: The files to read. If None, each image is passed as bytes instead of an index.
    """

    def __init__(
        self,
        *,
        size: tuple[int, int],
        crop: CenterCrop | RandomCrop,
        flip: bool,
        max_pixels: int,
        cache: PixelCache | None,
        files: ImageFiles | None,
    ) -> None:
        self._size, self._crop, self._flip = size, crop, flip
        self._max_pixels, self._cache, self._files = max_pixels, cache, files
        self._resizer = BoxResizer(*size, crop.blends_edges)

    def write_image(self, target: Pixels, source: bytes | int, random_key: bytes) -> None:
        """Write the image `source` to `target`, with the augmentation that `random_key` selects.

        The thread calls `flush_output` after its last image.
        """
        # A hash takes a tenth of the time of creating a NumPy generator.
        words = _RANDOM_WORDS.unpack(hashlib.shake_128(random_key).digest(_RANDOM_WORDS.size))
        cache, encoded = self._cache, None
        key = self._make_cache_key(source) if cache else None
        shape = cache.get_shape(key) if cache else None
        if shape is None:
            encoded = open_image(self._read_data(source), self._max_pixels)
            shape = encoded.shape
        box = self._crop.select_box(shape.height, shape.width, words)
        reduction = self._select_reduction(shape, box)
        image = cache.get_image(key, reduction) if cache else None
        if image is None:
            encoded = encoded or open_image(self._read_data(source), self._max_pixels)
            image = encoded.decode(reduction)
            if cache:
                cache.add_image(key, shape, image)
        self._resizer.resize_into(target, image, box, self._flip and words[-1] % 2 == 1)

    def flush_output(self) -> None:
        self._resizer.flush_output()

    def _read_data(self, source: bytes | int) -> bytes:
        if isinstance(source, bytes):
            return source
        assert self._files is not None
        return self._files.read_file(source)

    def _make_cache_key(self, source: bytes | int) -> Hashable:
        if isinstance(source, bytes):
            return hashlib.sha256(source).digest()
        assert self._files is not None
        return self._files.get_cache_key(source)

    def _select_reduction(self, shape: ImageShape, box: Box) -> int:
        """Return the largest divisor that leaves `box` at least as large as the output."""
        max_reduction = min(box.height / self._size[0], box.width / self._size[1])
        reduction = shape.max_reduction
        while reduction > 1 and reduction > max_reduction:
            reduction //= 2
        return reduction
