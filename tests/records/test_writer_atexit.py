"""A record writer stays open until every `atexit` handler has run."""

import subprocess
import sys

from tfqueues.records import TFRecordReader

PROGRAM = """
import atexit, sys
atexit.register(lambda: writer.write(b"end"))
from tfqueues.records import TFRecordWriter
writer = TFRecordWriter(sys.argv[1], "GZIP")
writer.write(b"start")
"""


def test_earlier_atexit_handler_can_write(tmp_path):
    path = tmp_path / "log.tfrecord"
    subprocess.run([sys.executable, "-c", PROGRAM, path], check=True, timeout=60)
    assert list(TFRecordReader(path, "GZIP")) == [b"start", b"end"]
