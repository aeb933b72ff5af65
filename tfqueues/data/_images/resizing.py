"""Antialiased bilinear resizing with fast_image_resize, whose filter equals Pillow's."""

import math
import threading

from cykooz_resizer import (
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)

from tfqueues.data._images._kernels.pixels import RgbxConverter
from tfqueues.data._images.crops import Box
from tfqueues.data._images.decoding import DecodedImage, Pixels


class BoxResizer(threading.local):
    """Resizes regions of images to `height` by `width`. Each thread has its own buffers."""

    def __init__(self, height: int, width: int, blends_edges: bool) -> None:
        self._blends_edges = blends_edges
        self._resizer, self._converter = Resizer(), RgbxConverter()
        self._options = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear), use_alpha=False)
        # The resizer is a third faster with 4 bytes per pixel than with 3.
        self._output = ImageData(width, height, PixelType.U8x4)

    def __reduce__(self) -> tuple[type, tuple[int, int, bool]]:
        return BoxResizer, (self._output.height, self._output.width, self._blends_edges)

    def resize_into(self, target: Pixels, image: DecodedImage, box: Box, flip: bool) -> None:
        """Write the region `box`, in the coordinates of the unreduced image, to `target`.

        `target` is complete after this thread's next call of this method or of `flush_output`.
        """
        pixels, reduction, image_top, image_left = image
        rows, top, height = self._select_span(
            image_top + box.top / reduction, box.height / reduction, len(pixels), len(target)
        )
        columns, left, width = self._select_span(
            image_left + box.left / reduction,
            box.width / reduction,
            pixels.shape[1],
            target.shape[1],
        )
        region = pixels[rows, columns]
        converter, options, output = self._converter, self._options, self._output
        data = converter.pack_pixels(region)
        source = ImageData(region.shape[1], len(region), PixelType.U8x4, data)
        options.crop_box = CropBox(left, top, width, height)
        self._resizer.resize(source, output, options)
        converter.defer_output(output.get_buffer(), target, flip)

    def flush_output(self) -> None:
        self._converter.flush_output()

    def _select_span(
        self, start: float, length: float, input_length: int, output_length: int
    ) -> tuple[slice, float, float]:
        """Return the pixels that the filter reads on one axis, and the box's span within them."""
        margin = max(1, length / output_length) if self._blends_edges else 0
        first = max(0, math.floor(start - margin))
        stop = min(input_length, math.ceil(start + length + margin))
        start -= first
        # Rounding may put the end of the box past the last pixel, which the resizer rejects.
        return slice(first, stop), start, min(length, stop - first - start)
