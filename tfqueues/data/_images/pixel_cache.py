"""The cache of decoded images that all iterations over one `decode_images` stage share."""

import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfqueues.data._images.decoding import DecodedImage, ImageShape

# An upper bound on the memory of an entry's key, array objects, tuples and dict slots.
_ENTRY_OVERHEAD_BYTES = 2048


class PixelCache:
    """Stores images until it is full. An unpickled copy is empty.

    It evicts nothing: each epoch reads every image once, so no replacement would add hits. An image
    has one entry for each reduction at which it was decoded, because the output depends on that.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._used_bytes = 0
        self._lock = threading.Lock()
        self._shapes: dict[Hashable, ImageShape] = {}
        self._images: dict[tuple[Hashable, int], DecodedImage] = {}

    def get_shape(self, key: Hashable) -> "ImageShape | None":
        return self._shapes.get(key)

    def get_image(self, key: Hashable, reduction: int) -> "DecodedImage | None":
        return self._images.get((key, reduction))

    def add_image(self, key: Hashable, shape: "ImageShape", image: "DecodedImage") -> None:
        """Store a copy of `image`, unless it does not fit or another thread has stored it."""
        byte_count = image.pixels.nbytes + _ENTRY_OVERHEAD_BYTES
        if self._used_bytes + byte_count > self._max_bytes:
            return
        image = image._replace(pixels=image.pixels.copy())
        with self._lock:
            has_capacity = self._used_bytes + byte_count <= self._max_bytes
            if has_capacity and (key, image.reduction) not in self._images:
                self._used_bytes += byte_count
                self._images[key, image.reduction] = image
                self._shapes[key] = shape

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelCache, (self._max_bytes,)
