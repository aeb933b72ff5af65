"""A `cached_property` without a lock, like that of Python 3.12 and later.

In Python 3.11, all instances of a class share one lock. A `MemoryError`, a Ctrl-C or a `fork` can
leave that lock held, and the property then blocks every other thread.
"""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
