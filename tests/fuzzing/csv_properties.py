"""Properties of CSV reading that hold for any bytes, for the seeded test and the fuzzer."""

import contextlib
import csv
import io
import re

import fsspec
from support.datasets import collect_elements_and_errors

from tfqueues._specs.dtypes import TEXT
from tfqueues.data import CsvDataset, read_csv
from tfqueues.data._readers.csv.block_parser import CsvTable, map_blocks
from tfqueues.data._readers.csv.columns import Column
from tfqueues.data._readers.csv.row_parser import peek_rows
from tfqueues.data._readers.csv.text_reader import TextFileReader

PATH = "memory://fuzzed.csv"


def make_seed_inputs():
    return [
        b'\xef\xbb\xbfid,name,x\r\n1,"a, ""b""",2.5\r\n\r\n2,"c\nd",NA\r\n',
        b'Title;;\n;;\na;b;c\n1.234,5; "x" ;true\n"open',
        b'sep=\t\ra\tb\r""\t-1e3\r"x"y\t007',
    ]


def check_rows(data):
    """Assert that Arrow, the Python grammar and the csv module split well-formed rows equally."""
    data = data.decode("latin-1").encode()
    fsspec.filesystem("memory").pipe(PATH, data)
    for delimiter, quoting in ((",", True), (" ", True), ("\t", True), (";", False)):
        with contextlib.closing(TextFileReader(PATH, "", "utf-8", None)) as file:
            rows = peek_rows(file, delimiter, quoting, len(data) + 1)
            if not rows:
                continue
            field_count = len(rows[0].fields)
            columns = [Column(index, "", TEXT, "", ("",)) for index in range(field_count)]
            table = CsvTable(delimiter, quoting, field_count, field_count, columns)
            block = next(map_blocks(file, table, lambda block: block))
        assert rows[-1].end[0] == len(data)
        assert [row.line for row in rows[1:]] == [row.end[1] for row in rows[:-1]]
        cells = zip(*[array.to_pylist() for array in block.cells], strict=True)
        parsed = dict(zip(block.lines.tolist(), map(list, cells), strict=True))
        for row in rows:
            if row.end > block.end:
                break
            is_valid = bool(row.width) and not row.error and len(row.fields) == field_count
            assert (row.line in parsed) == is_valid
            assert (row.line in block.errors) == bool(row.width and not is_valid)
            text = delimiter.encode().join(row.fields).decode()
            if is_valid and (delimiter == " " or not re.search(' "|" ', text)):
                style = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
                lines = io.StringIO(text, newline="")
                reader = csv.reader(lines, delimiter=delimiter, quoting=style, strict=True)
                assert [parsed[row.line]] == list(reader)


def check_file(data):
    """Assert that reading yields only rows and tfqueues errors, and return the row count."""
    fsspec.filesystem("memory").pipe(PATH, data)
    datasets = [
        read_csv(PATH),
        CsvDataset(PATH, ["", 0.0], header=bool(len(data) % 2)),
        CsvDataset(PATH, [""], skip_blank_rows=False),
    ]
    return sum(
        not isinstance(outcome, str)
        for dataset in datasets
        for outcome in collect_elements_and_errors(dataset)
    )
