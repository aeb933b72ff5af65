"""Selection of the component that holds the priority of a priority queue's element."""

from tfqueues._specs.structure import Node

PRIORITY_KEY = "priority"


def find_priority_index(structure: Node) -> int:
    """Return the index of the component under the top-level key "priority", or 0 without one."""
    paths = enumerate(structure.iter_paths())
    return next((index for index, path in paths if path[:1] == (PRIORITY_KEY,)), 0)
