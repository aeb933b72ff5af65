"""Opening an LMDB database, and a script that reads the last page of every entry.

The script's arguments are the database file and the directory from which to import `lmdb`.
"""

import os
import sys
from typing import Any

CORRUPT_EXIT_CODE = 3


def open_environment(lmdb: Any, path: str) -> Any:
    directory, name = os.path.split(path)
    is_directory_database = name == "data.mdb"
    lock_path = os.path.join(directory, "lock.mdb") if is_directory_database else f"{path}-lock"
    # A writer does not reuse the pages of readers that hold a lock. If there is no lock file, there
    # is no writer.
    return lmdb.open(
        directory if is_directory_database else path,
        subdir=is_directory_database,
        readonly=True,
        create=False,
        lock=os.access(lock_path, os.W_OK),
    )


def scan_database(path: str, import_directory: str) -> None:
    import resource

    sys.path.append(import_directory)
    import lmdb

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        with open_environment(lmdb, path).begin(buffers=True) as transaction:
            for _, value in transaction.cursor():
                bytes(value[-1:])  # The pages of a value are consecutive, so the last suffices.
    except (lmdb.CorruptedError, lmdb.PageNotFoundError):
        sys.exit(CORRUPT_EXIT_CODE)


if __name__ == "__main__":
    scan_database(*sys.argv[1:])
