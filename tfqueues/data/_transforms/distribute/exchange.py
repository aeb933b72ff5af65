"""`PeerExchange`: the values that ranks exchange through the store of `torch.distributed`.

A rank could compute every value here itself by reading the other ranks' partitions, and does so if
a value is missing. So no call blocks, and a rank that exits or iterates alone causes no deadlock.
"""

import math
import pickle
import zlib
from typing import Any

# A `TCPStore` rejects values of more than 8 MiB.
_CHUNK_BYTES = 1 << 22


class PeerExchange:
    """Publishes the values of one rank, and fetches those of other ranks.

    Args:
        store: A `torch.distributed.Store`, or None to publish and fetch nothing.
        job_name: Identifies the pipeline and the world size.
        iteration_key: Identifies the iteration. Alternate iterations use the same keys, so that
            the store does not grow.
        rank: This rank.
    """

    def __init__(
        self, store: Any, job_name: str, iteration_key: tuple[int, ...], rank: int
    ) -> None:
        self._store, self._iteration_key, self._rank = store, iteration_key, rank
        self._prefix = f"tfqueues/{job_name}/{sum(iteration_key) % 2}"
        self._existing_keys: set[str] = set()

    @property
    def is_connected(self) -> bool:
        """False once the store has failed, as it does when the process that serves it exits."""
        return self._store is not None

    def _call_store(self, method_name: str, *args: Any) -> Any:
        try:
            return None if self._store is None else getattr(self._store, method_name)(*args)
        except RuntimeError:
            self._store = None
            return None

    def publish_value(self, name: str, value: Any, max_bytes: float = math.inf) -> None:
        """Replace this rank's value for `name`, unless its size exceeds `max_bytes`."""
        if not self.is_connected or len(data := pickle.dumps(value)) > max_bytes:
            return
        key = f"{self._prefix}/{name}/{self._rank}"
        offsets = range(_CHUNK_BYTES, len(data), _CHUNK_BYTES)
        for offset in offsets:
            self._call_store("set", f"{key}/{offset}", data[offset : offset + _CHUNK_BYTES])
        header = self._iteration_key, offsets, zlib.crc32(data), data[:_CHUNK_BYTES]
        self._call_store("set", key, pickle.dumps(header))

    def fetch_values(self, name: str, ranks: list[int]) -> dict[int, Any]:
        """Return the values that `ranks` have published in this iteration, by rank."""
        keys = {f"{self._prefix}/{name}/{rank}": rank for rank in ranks}
        for key in keys.keys() - self._existing_keys:
            if self._call_store("check", [key]):  # A `get` would wait for a missing key.
                self._existing_keys.add(key)
        existing_keys = list(self._existing_keys & keys.keys())
        headers = self._call_store("multi_get", existing_keys) if existing_keys else None
        values = {}
        for key, header in zip(existing_keys, headers or (), strict=False):
            iteration_key, offsets, checksum, data = pickle.loads(header)
            if iteration_key == self._iteration_key:
                chunks = [self._call_store("get", f"{key}/{offset}") or b"" for offset in offsets]
                # Replicas of a rank, as in tensor parallelism, write the same keys concurrently.
                if zlib.crc32(data := b"".join([data, *chunks])) == checksum:
                    values[keys[key]] = pickle.loads(data)
        return values
