"""Writing small shards, and checking the properties that all of their readers share."""

import io
import json
import tarfile

import pytest

from support.datasets import collect_outcomes
from tfqueues.data import Dataset


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_parquet(path, columns, **options):
    table = pytest.importorskip("pyarrow").table(columns)
    pytest.importorskip("pyarrow.parquet").write_table(table, path, **options)
    return path


def make_tar(members, archive_format=tarfile.USTAR_FORMAT):
    """Return an archive of `members`: pairs of a name and bytes, or `TarInfo`s without data."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=archive_format) as archive:
        for member in members:
            info, data = (member, b"") if isinstance(member, tarfile.TarInfo) else member
            info = tarfile.TarInfo(info) if isinstance(info, str) else info
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def read_results(dataset):
    """Return the elements and the errors of `dataset`, in order."""
    iterator, results = iter(dataset), []
    while True:
        try:
            results.append(next(iterator))
        except StopIteration:
            return results
        except Exception as error:
            results.append(error)


def collect_partitions(dataset, count):
    """Return the outcomes of the `count` parts of a source in order, with errors as their types."""
    parts = [Dataset(dataset.stage.partition(count, index)) for index in range(count)]
    outcomes = [outcome for part in parts for outcome in collect_outcomes(iter(part))]
    return [outcome if isinstance(outcome, dict) else outcome[0] for outcome in outcomes]
