"""`BlockDecoder`: decodes the images of a block of elements, on a thread or in a process."""

import copy
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tfqueues.data._images._kernels.pixels import allocate_bytes
from tfqueues.data._images.decoding import Pixels
from tfqueues.data._images.elements import describe_image, get_encoded_image
from tfqueues.data._images.transform import ImageTransform
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import ReadResult
from tfqueues.data._pipeline.thread_limits import ThreadPool
from tfqueues.data._transforms.map import BlockMapper
from tfqueues.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError

if TYPE_CHECKING:
    from tfqueues.data._images.stage import DecodeImages


class BlockDecoder:
    """The `BlockFunction` of `decode_images`. With `in_processes`, it can be pickled."""

    def __init__(self, stage: "DecodeImages", context: Context, in_processes: bool) -> None:
        self._stage_name, self._key, self._size = stage.name, stage.key, stage.size
        self._pool: ThreadPool | None = None if in_processes else context.options.get("thread_pool")
        self._index_map = context.get_index_map(stage.random)
        self.seed_sequence = (
            None if stage.random is None else context.make_seed_sequence(stage.random)
        )
        self._files = stage.get_deferred_files()
        # The input is only searched for the file of an error, and may not be picklable.
        self._input = None if in_processes else stage.input
        self._transform = ImageTransform(
            size=stage.size,
            crop=stage.crop,
            flip=stage.flip,
            max_pixels=stage.max_pixels,
            cache=stage.cache,
            files=self._files,
        )
        row_count = None if in_processes else stage.batch_size
        self._slabs = None if row_count is None else SlabAllocator(row_count, (*stage.size, 3))

    def with_seed_sequence(self, seed_sequence: np.random.SeedSequence | None) -> Self:
        decoder = copy.copy(self)
        decoder.seed_sequence = seed_sequence
        return decoder

    def __call__(self, first_index: int, elements: Iterator[Any], max_bytes: float) -> ReadResult:
        get_target = self._slabs.allocate_row if self._slabs else self._allocate_image
        return self.decode_block(first_index, elements, max_bytes, get_target)

    def _allocate_image(self, position: int) -> Pixels:
        return np.empty((*self._size, 3), np.uint8)

    def decode_block(
        self,
        first_index: int,
        elements: Iterator[Any],
        max_bytes: float,
        get_target: Callable[[int], Pixels],
    ) -> ReadResult:
        """Like a call, but write the image at each position to `get_target(position)`."""
        positions, seed = itertools.count(first_index), b""
        if self.seed_sequence is not None:
            seed = self.seed_sequence.generate_state(4).astype("<u4").tobytes()

        def decode_next(*arguments: Any) -> dict[Any, Any]:
            element = arguments[0] if len(arguments) == 1 else arguments
            position = next(positions)
            return self._decode_element(element, get_target(position), position, seed)

        mapper = BlockMapper(
            decode_next,
            self._stage_name,
            None,
            self._index_map,
            self._pool,
            None,
            copies_retained_results=False,
        )
        try:
            return mapper(first_index, elements, max_bytes)
        finally:
            self._transform.flush_output()

    def _decode_element(
        self, element: Any, target: Pixels, position: int, seed: bytes
    ) -> dict[Any, Any]:
        key, files = self._key, self._files
        source = get_encoded_image(element, key) if files is None else element[key]
        random_key = b"%b%d" % (seed, self._index_map(position))
        try:
            self._transform.write_image(target, source, random_key)
        except (DataLossError, InvalidArgumentError, ResourceExhaustedError) as error:
            name = (
                describe_image(element, key, self._input)
                if files is None
                else repr(files.get_path(element[key]))
            )
            reason = str(error).rstrip(".")
            raise type(error)(f"Cannot decode {name}: {reason}.") from error.__cause__
        return {**element, key: target}


class SlabAllocator:
    """Assigns the position `n` to row `n % row_count` of the slab `n // row_count`.

    A slab is thus a batch, unless an earlier element failed.
    """

    def __init__(self, row_count: int, shape: tuple[int, ...]) -> None:
        self._row_count, self._shape = row_count, shape
        # The slabs of which a row is in use.
        self._slabs: weakref.WeakValueDictionary[int, Pixels] = weakref.WeakValueDictionary()
        self._slab_lock = threading.Lock()

    def allocate_row(self, position: int) -> Pixels:
        row_count, shape = self._row_count, self._shape
        slab_index, row_index = divmod(position, row_count)
        row_bytes = math.prod(shape)
        with self._slab_lock:
            slab = self._slabs.get(slab_index)
            if slab is None:
                slab = self._slabs[slab_index] = allocate_bytes(row_count * row_bytes)
        return slab[row_index * row_bytes : (row_index + 1) * row_bytes].reshape(shape)
