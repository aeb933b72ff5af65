"""Splitting a source's files into the parts that `Stage.partition` returns."""

from collections.abc import Sequence


def split_ranges(sizes: Sequence[int], count: int, index: int) -> list[tuple[int, int, int]]:
    """Return the part `index` of `count` contiguous parts of the concatenated files.

    The parts differ in size by at most 1, and the larger ones come first.

    Args:
        sizes: The size of each file, in any unit, such as rows or bytes.
        count: The number of parts.
        index: The index of the part.

    Returns:
        `(file_index, start, stop)` for each nonempty range in the part, in file order.
    """
    part_size, remainder = divmod(sum(sizes), count)
    start = index * part_size + min(index, remainder)
    stop = start + part_size + (index < remainder)
    ranges = []
    for file_index, size in enumerate(sizes):
        if max(start, 0) < min(stop, size):
            ranges.append((file_index, max(start, 0), min(stop, size)))
        start, stop = start - size, stop - size
    return ranges
