"""`read_csv` and `CsvDataset`."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import pickle
import random
import zlib
from decimal import Decimal

import numpy as np
import pytest
from fuzzing import csv_properties
from support.datasets import check_resumes, collect_elements_and_errors
from support.scripts import run_script

from tfqueues import errors
from tfqueues.data import CsvDataset, read_csv
from tfqueues.data._readers.csv import read_csv as read_csv_module
from tfqueues.data._readers.csv import text_reader

pytest.importorskip("pyarrow")

CANONICAL_CSV = 'id,name,price\n1,"Li, ""Bo""",1234.5\n2,"two\nlines",-0.25\n3,José,7\n'
ROWS = [(1, 'Li, "Bo"', 1234.5), (2, "two\nlines", -0.25), (3, "José", 7.0)]


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_file


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text_reader, "BLOCK_BYTES", 64)


def format_csv(rows=(("id", "name", "price"), *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read_column(dataset, name):
    return next(iter(dataset.batch(10**6)))[name]


FORMAT_VARIANTS = {
    "canonical": CANONICAL_CSV,
    "byte-order mark": "\ufeff" + format_csv(quoting=csv.QUOTE_ALL),
    "CRLF": format_csv(),
    "CR": format_csv().replace("\r\n", "\r"),
    "no last line break": CANONICAL_CSV[:-1],
    "semicolons": format_csv(delimiter=";"),
    "tabs": format_csv(delimiter="\t"),
    "sep line": "sep=|\n" + format_csv(delimiter="|"),
    "blank rows": "\n" + CANONICAL_CSV.replace("\n2", '\n\n,,\n  \n"","",""\n2') + "\n\n,,\n",
    "title": "Prices\n\n" + CANONICAL_CSV,
    "title with a comma": "Prices, May 2024\n" + CANONICAL_CSV,
    "padded title": "Prices,,\n,,\n" + CANONICAL_CSV,
    "details": "Exported,2024-05-01,\nBy,Bo,\n,,\n" + CANONICAL_CSV,
    "group labels": "Product,,Values\n" + CANONICAL_CSV,
    "details without a blank row": "Exported,2024-05-01,\n" + CANONICAL_CSV,
    "title and semicolons": "Prices, May\n" + format_csv(delimiter=";"),
    "empty trailing column": format_csv().replace("\r", ","),
    "empty trailing column below the header": "id,name,price\n"
    + format_csv(ROWS).replace("\r", ","),
    "padded numbers": CANONICAL_CSV.replace("\n1,", "\n +1 ,").replace(",7", ", 7e0\t"),
    "padded quotes": CANONICAL_CSV.replace(',"', ', "').replace('s",', 's" ,'),
}


@pytest.mark.parametrize("text", FORMAT_VARIANTS.values(), ids=FORMAT_VARIANTS)
def test_format_variants_yield_same_rows(write_file, text):
    path = write_file(text)
    assert list(read_csv(path)) == [
        {"id": row_id, "name": name, "price": price} for row_id, name, price in ROWS
    ]
    assert list(CsvDataset(path, [np.int64, str, 0.0], header=True)) == ROWS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1,\n2,NA\n3,5\n", [np.nan, np.nan, 5.0]),
        ("a,b\n1,TRUE\n2,false\n", [True, False]),
        ("a,b\n1,007\n2,120\n", ["007", "120"]),
        ("a,b\n1,NA\n2,FR\n3,\n4,DE\n", ["NA", "FR", "", "DE"]),
        ("a,b\n1,9223372036854775807\n2,1\n", [2**63 - 1, 1]),
        ("a,b\n1,9223372036854775808\n2,1\n", ["9223372036854775808", "1"]),
        ("a,b\n1,9007199254740993\n2,\n", ["9007199254740993", ""]),
        ("a,b\n1,0x10\n2,0x11\n", ["0x10", "0x11"]),
        ('a,b\n1,5" disk\n2,x\n', ['5" disk', "x"]),
        ("a,b\n1, x\n2,y \n", [" x", "y "]),
        ("a, b\n1, x\n2, y\n", ["x", "y"]),
        ("a;b\n1;1.234,5\n2;\u22120,25\n", [1234.5, -0.25]),
        ("a;b\n0,5;1.234\n1;2\n", [1234, 2]),
        ("a;b\n1;1\u00a0234,5\n2;3\n", [1234.5, 3.0]),
        ('a,b\n0.5,"1,234"\n1,2\n', [1234, 2]),
        ("a,b\n1,1.234\n2,2.500\n", [1.234, 2.5]),
        (",b\n0,5\n1,6\n", [5, 6]),
        ('b\nx\n""\ny\n\n', ["x", "", "y"]),
        ("a,b\n1,2\n3,-\n5,6\n", ["2", "-", "6"]),
        ("a,b\n1,true\n2,false\n3,?\n", ["true", "false", "?"]),
        ('a,b\nx,"1,234"\n', ["1,234"]),
        ('a,b\n0.5,"1,2"\n', ["1,2"]),
        ("b\nComedy|Drama\nWar|Drama\n", ["Comedy|Drama", "War|Drama"]),
        ("b\n7\n1;2\n3;4\n", ["7", "1;2", "3;4"]),
        ("Title\na|b\nx|1\ny|2\n", [1, 2]),
        ('a,b\n1,"101,102,103"\n2,7\n', ["101,102,103", "7"]),
        ("Words,\n,\na,b\nx,y\nz,w\n", ["y", "w"]),
    ],
)
def test_dtypes_are_inferred_from_cells(write_file, text, expected):
    actual = read_column(read_csv(write_file(text)), "b")
    assert actual.dtype == (object if isinstance(expected[0], str) else np.array(expected).dtype)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("a;b\nx;2\ny;1.234\n", "line 3: .*'1.234'.*decimal", {"decimal": ","}),
        ("a,b;c\n1,2;3\n", "either ',' or ';'", {"delimiter": ";"}),
        ("1,2\n3,4\n", "line 1: .*number 1 for a name", {"column_names": ["a", "b"]}),
        ("Sales, May\na,b\nx,1\ny,2\n", "line 1: either this line or line 2", {"header_line": 2}),
        ("Sales, May\n\na,b\nx,y\n", "line 1: either this line or line 3", {"header_line": 3}),
        ("0,1,2\n3,4,5\n", "line 1: .*number 0 for a name", {"header_line": 1}),
        ("0,1\n0.1,0.9\n", "line 1: .*number 0 for a name", {"header_line": 1}),
        ("0.2,0.5,0.8\n0.1,0.4,0.9\n0.3,0.6,0.7\n", "number 0.2 for a name", {"header_line": 1}),
        ("940,450,720\n0.1,0.4,0.9\n0.3,0.6,0.7\n", "number 940 for a name", {"header_line": 1}),
        ("x,1990\ny,1985\n", "line 1: .*number 1990 for a name", {"column_names": ["a", "b"]}),
        ("Title\na,b\nx,y\nz,w\n", "line 1: either this line or line 2", {"header_line": 2}),
        ('"Open\na,b\n1,2\n', "line 1: a quote is never closed", {"header_line": 2}),
        ("a,b\n1,é\n".encode("cp1252"), "line 2: .*not utf-8", {"encoding": "cp1252"}),
        ("é,b\n1,2\n".encode("cp1252"), "line 1: .*not utf-8", {"encoding": "cp1252"}),
        (
            gzip.compress(CANONICAL_CSV.encode(), mtime=0),
            "compression_type",
            {"compression_type": "GZIP"},
        ),
    ],
)
def test_ambiguous_file_is_rejected_without_explicit_option(write_file, text, message, options):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        list(read_csv(write_file(text)))
    assert list(read_csv(write_file(text), **options))


def test_invalid_rows_raise_at_their_positions(write_file):
    text = '1,a\n2\n3,"b\nc"\n0x4,d\n5,e,f\n,g\n99999999999,h\n6,"i\n7,"j"\n8,k\n9,"l\n10,m\n'
    actual = collect_elements_and_errors(CsvDataset(write_file(text), [np.int32, ""]))
    expected = [
        (1, b"a"),
        "line 2: expected 2 fields separated by ',', found 1",
        (3, b"b\nc"),
        "line 5: field 0 is not a valid int32: '0x4'",
        "line 6: expected 2 fields",
        "line 7: field 0 is missing",
        "line 8: field 0 is not a valid int32",
        "line 9: text follows a closing quote",
        (8, b"k"),
        "line 12: a quote is never closed",
    ]
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert (
            expected_item in actual_item
            if isinstance(expected_item, str)
            else expected_item == actual_item
        )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("land,2020\nfr,1\n", {"land": "fr", "2020": 1}),
        ("Title\n\n2019,2020\n1,2\n", {"2019": 1, "2020": 2}),
        (",0,1\n0,5,6\n", {"column_0": 0, "0": 5, "1": 6}),
        ("0,1,2\n0.5,1.0,2e-3\n", {"0": 0.5, "1": 1.0, "2": 0.002}),
        ("a,a,a_1,a\n1,2,3,4\n", {"a": 1, "a_2": 2, "a_1": 3, "a_3": 4}),
        ("a,b,,\n1,x,y,\n", {"a": 1, "b": "x", "column_2": "y"}),
        ("a,\n1,2\n", {"a": 1, "column_1": 2}),
        ("id,Pick,\n,one,two\n7,y,n\n", {"id": np.nan, "Pick": "one", "column_2": "two"}),
    ],
)
def test_column_names_are_read_from_header(write_file, text, expected):
    np.testing.assert_equal(next(iter(read_csv(write_file(text)))), expected)


def test_row_may_omit_only_unnamed_trailing_columns(write_file):
    path = write_file("a,b,,\n1,x,,\n2,y\n3,z,note,\n4\n5,w,,\n")
    *rows, error, last_row = collect_elements_and_errors(read_csv(path))
    assert [row["column_2"] for row in (*rows, last_row)] == ["", "", "note", ""]
    assert rows[1] == {"a": 2, "b": "y", "column_2": ""}
    assert "line 5: expected 4 fields separated by ',', found 1" in error
    path = write_file("a,b\n1,x,\n2,y\n3,z,\n")
    assert [row["b"] for row in read_csv(path)] == ["x", "y", "z"]


@pytest.fixture
def small_samples(monkeypatch, small_blocks):
    monkeypatch.setattr(read_csv_module, "_MIN_SAMPLE_BYTES", 32)


@pytest.mark.parametrize("cached_bytes", [0, 10**6])
@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("", [12.0, np.nan]),
        ("2.5", [12.0, 2.5]),
        ("2,5", [12.0, 2.5]),
        ("007", ["12", "007"]),
        ("At-Large", ["12", "At-Large"]),
        (str(2**63), ["12", str(2**63)]),
    ],
)
def test_late_cell_determines_dtype(
    write_file, small_samples, monkeypatch, cached_bytes, cell, expected
):
    monkeypatch.setattr(read_csv_module, "_MAX_CACHED_BYTES", cached_bytes)
    paths = [
        write_file("a;b\n" + "1;12\n" * 60, "0.csv"),
        write_file("a;b\n" + "1;12\n" * 60 + f"1;{cell}\n"),
    ]
    dataset = read_csv(paths)
    for _ in range(2):
        values = read_column(dataset, "b")
        np.testing.assert_array_equal(values, [expected[0]] * 120 + [expected[1]])
        assert values.dtype == (object if isinstance(expected[0], str) else float)


def test_late_value_keeps_unnamed_column(write_file, small_samples):
    path = write_file("a,\n" + "1,\n" * 200 + "1,note\n")
    assert read_column(read_csv(path), "column_1").tolist() == [""] * 200 + ["note"]


def test_dtypes_are_inferred_again_after_file_changes(write_file):
    dataset = read_csv(write_file("a\n1\n"))
    assert list(dataset) == [{"a": 1}]
    write_file("a\n01\n")
    assert list(dataset) == [{"a": "01"}]


@pytest.mark.parametrize("cell", ["2.5", "007"])
def test_late_mismatched_cell_in_remote_file_raises(small_samples, cell):
    path, file_system = "memory://late.csv", pytest.importorskip("fsspec").filesystem("memory")
    file_system.pipe(path, ("a,b\n" + "1,2\n" * 100 + f"1,{cell}\n").encode())
    assert (
        f"line 102: column 'b' is not a valid int64: '{cell}'"
        in collect_elements_and_errors(read_csv(path))[-1]
    )
    assert read_column(read_csv(path, dtypes={"b": "float32"}), "b")[-1] == np.float32(cell)
    file_system.rm(path)


def test_pickled_dataset_keeps_required_columns(write_file):
    dataset = pickle.loads(pickle.dumps(CsvDataset(write_file("1,2\n,3\n"), [np.int32, 0])))
    assert "line 2: field 0 is missing" in collect_elements_and_errors(dataset)[1]


def test_read_csv_does_not_silently_drop_a_row_of_missing_values(write_file):
    path = write_file("v,w\n1,1\n,\n3,2\n")
    first, error, last = collect_elements_and_errors(read_csv(path))
    assert (first, last) == ({"v": 1, "w": 1}, {"v": 3, "w": 2})
    assert "line 3: the row may be blank" in error
    assert list(read_csv(path, skip_blank_rows=True)) == [first, last]
    [batch] = read_csv(path, skip_blank_rows=False).batch(9)
    np.testing.assert_array_equal(batch["v"], [1, np.nan, 3])
    [batch] = read_csv(write_file("v,w\n,\n1.0,\n,\n3.5,2.0\n")).batch(9)
    np.testing.assert_array_equal(batch["v"], [np.nan, 1, np.nan, 3.5])


def test_row_of_delimiters_requires_skip_blank_rows(write_file):
    path = write_file("1,2\n,\n\n3,4\n")
    assert (
        "line 2: the row may be blank" in collect_elements_and_errors(CsvDataset(path, [7, 8]))[1]
    )
    assert list(CsvDataset(path, [7, 8], skip_blank_rows=True)) == [(1, 2), (3, 4)]
    assert list(CsvDataset(path, [7, 8], skip_blank_rows=False)) == [(1, 2), (7, 8), (3, 4)]
    assert list(CsvDataset(write_file("\n1\r\n\n"), [7], skip_blank_rows=False)) == [
        (7,),
        (1,),
        (7,),
    ]


def test_columns_dtypes_and_defaults_options(write_file):
    path = write_file("n,day,word,x\n1,2024-02-29,,a\n,,b,a\n3,01/02/2024,c,a\n")
    options = {"dtypes": {"day": "M8[D]", "word": bytes}, "defaults": {"n": -1, "word": "?"}}
    first, second, third = collect_elements_and_errors(
        read_csv(path, columns=["word", "n", "day"], **options)
    )
    assert first == {"word": b"?", "n": 1, "day": np.datetime64("2024-02-29")}
    assert (second["n"], second["n"].dtype, np.isnat(second["day"])) == (-1, np.int64, True)
    assert "line 4: column 'day' is not a valid datetime64[D]" in third
    assert (
        "no column 'z' among ['n'"
        in collect_elements_and_errors(read_csv(path, dtypes={"z": int}))[0]
    )


def test_files_share_dtypes_and_match_columns_by_name(write_file, tmp_path):
    write_file("", "0.csv")
    write_file("a,b\n1,x\n", "1.csv")
    write_file("a,c\n1,x\n", "2.csv")
    write_file(gzip.compress(b"Title\n\nb,a\ny,2.5\n"), "3.csv.gz")
    first, error, last = collect_elements_and_errors(read_csv(tmp_path / "*.csv*"))
    assert (first, last, first["a"].dtype) == ({"a": 1, "b": "x"}, {"a": 2.5, "b": "y"}, float)
    assert "2.csv, line 1: there is no column 'b'" in error


def test_shards_split_by_file_and_share_dtypes(write_file, tmp_path):
    write_file("a\n1\n2\n", "0.csv")
    write_file("a\n2.5\n", "1.csv")
    first, second = (
        read_column(read_csv(tmp_path / "*").auto_shard(2, number), "a") for number in range(2)
    )
    assert (first.tolist(), second.tolist(), first.dtype) == ([1, 2], [2.5], float)


def test_truncated_compressed_file_yields_complete_rows_then_raises(write_file):
    text = "".join(f"{number},{number}\n" for number in range(1000, 3000)).encode()
    path = write_file(zlib.compress(text)[:-900])
    *rows, error = collect_elements_and_errors(CsvDataset(path, [0, 0], "ZLIB"))
    assert rows == [(number, number) for number in range(1000, 1000 + len(rows))]
    assert len(rows) > 1000
    assert error.startswith("DataLossError")


def test_row_over_size_limit_is_rejected(write_file, monkeypatch, small_blocks):
    monkeypatch.setattr(text_reader, "MAX_ROW_BYTES", 1000)
    actual = collect_elements_and_errors(
        CsvDataset(write_file('1\n"2\n' + "3\n" * 1000), [np.int32])
    )
    assert (actual[0], len(actual)) == ((1,), 2)
    assert "line 2: the row is over" in actual[1]


@pytest.mark.parametrize("seed", range(12))
def test_csv_writer_output_round_trips(write_file, small_blocks, seed):
    rng = random.Random(seed)
    rows = [
        (number, *["".join(rng.choices('ab,;\t "\r\né', k=rng.randrange(6))) for _ in range(2)])
        for number in range(60)
    ]
    dialect = {"delimiter": rng.choice(",;\t "), "quoting": rng.choice([0, csv.QUOTE_ALL])}
    path = write_file(format_csv(rows, **dialect))
    record_defaults = [np.int32, "", ""]
    actual = [
        (number, first.decode(), second.decode())
        for number, first, second in CsvDataset(
            path, record_defaults, field_delim=dialect["delimiter"]
        )
    ]
    assert actual == rows


def make_random_inputs(count):
    rng = random.Random(0)
    pieces = [*map(str.encode, ',,;\n\n\r"" \t1a'), b"2.5", b"\xff", b"NA", codecs.BOM_UTF8]
    return [b"".join(rng.choices(pieces, k=rng.randrange(60))) for _ in range(count)]


def test_random_bytes_are_split_like_csv_module():
    for text in [*csv_properties.make_seed_inputs(), *make_random_inputs(300)]:
        csv_properties.check_rows(text)


def test_random_bytes_yield_rows_or_library_errors(small_blocks):
    assert sum(map(csv_properties.check_file, make_random_inputs(400))) > 200


@pytest.mark.parametrize("name", ["table.csv", "table.csv.gz"])
def test_csv_resumes_from_every_position(write_file, small_blocks, name):
    lines = [f'{number},"x\n{number}"\n' if number % 7 else "bad\n\n" for number in range(1, 25)]
    text = ("\ufeffTitle\n\nn,text\n" + "".join(lines)).encode()
    path = write_file(gzip.compress(text) if name.endswith("gz") else text, name)
    assert len(check_resumes(lambda: read_csv([path, path]))) > 5


def test_state_is_small_and_rejects_changed_file(write_file):
    path = write_file("n\n" + "".join(f"{number}\n" for number in range(100_000)))
    rows = iter(read_csv(path).batch(50_001))
    next(rows)
    state, resumed = rows.state_dict(), iter(read_csv(path).batch(50_001))
    resumed.load_state_dict(state)
    assert next(resumed)["n"].tolist() == list(range(50_001, 100_000))
    assert len(repr(state)) < 20_000
    write_file("n\n1\n")
    with pytest.raises(errors.InvalidArgumentError, match="sizes and times"):
        iter(read_csv(path).batch(50_001)).load_state_dict(state)


def test_memory_does_not_grow_with_file_size(write_file):
    path = write_file("a,b\n" + f"1,{'x' * 197}\n" * 600_000)
    result = run_script(f"""
        import resource
        from tfqueues.data import read_csv
        peaks = [resource.getrusage(0).ru_maxrss for _ in read_csv({str(path)!r}).batch(5000)]
        print((peaks[-1] - peaks[10]) // 1024)
    """)
    assert int(result.stdout) < 20, result.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"record_defaults": []},
        {"record_defaults": [[1, 2]]},
        {"record_defaults": [complex]},
        {"field_delim": "::"},
        {"select_cols": [1, 0]},
        {"select_cols": [0]},
        {"select_cols": [0, 1], "exclude_cols": [2]},
        {"exclude_cols": [3]},
        {"compression_type": "XZ"},
        {"encoding": "hex"},
    ],
    ids=str,
)
def test_invalid_arguments_are_rejected_by_constructor(write_file, options):
    with pytest.raises(errors.InvalidArgumentError):
        CsvDataset(write_file("1,2\n"), **{"record_defaults": [0, 0]} | options)


def iter_decimal_strings(rng):
    for _ in range(4000):
        digits = "".join(rng.choices("0123456789", k=rng.randint(1, 21)))
        point_index = rng.randint(0, len(digits))
        yield rng.choice(["", "-"]) + digits[:point_index] + "." + digits[point_index:]
    # Values at or near the midpoint of two floats, where double rounding is wrong.
    for _ in range(2000):
        low = np.float32(rng.uniform(1, 1000))
        tie = (Decimal(float(low)) + Decimal(float(np.nextafter(low, np.float32(2000))))) / 2
        yield f"{tie:.{rng.randint(12, 15)}f}"
    yield from ["0", "-0", "-0.0", "9007199254740993", "16777217", "1e-5", " 2 ", '"3"', "+4"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("decimal_mark", [".", ","])
def test_float_rounding_matches_arrow(write_file, dtype, decimal_mark):
    import pyarrow as pa

    cells = list(iter_decimal_strings(random.Random(0)))
    path = write_file("\n".join(cells).replace(".", decimal_mark))
    (values,) = next(
        iter(CsvDataset(path, [dtype], field_delim=";", decimal=decimal_mark).batch(10_000))
    )
    expected = pa.array([cell.strip(' "+') for cell in cells]).cast(pa.from_numpy_dtype(dtype))
    assert values.tobytes() == expected.to_numpy().tobytes()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integers_outside_dtype_range_are_rejected(write_file, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    path = write_file("\n".join(map(str, [low, low - 1, high, high + 1, "1.0", "-", "007"])))
    actual = list(collect_elements_and_errors(CsvDataset(path, [dtype])))
    assert [row[0] for row in actual if not isinstance(row, str)] == [low, high, 7]
    assert [
        f"line {number}" in row for number, row in enumerate(actual, 1) if isinstance(row, str)
    ] == [True] * 4


@pytest.mark.parametrize("cell", ["0xFFFFFFFF", "0X10"])
def test_hexadecimal_cell_is_not_an_integer(write_file, cell):
    first, error = collect_elements_and_errors(
        CsvDataset(write_file(f"1,TX\n{cell},NY\n"), [0, ""])
    )
    assert first == (1, b"TX")
    assert f"line 2: field 0 is not a valid int32: '{cell}'" in error


def test_na_value_may_be_a_number(write_file):
    dataset = CsvDataset(write_file("1\n-999\n"), [7], na_value="-999")
    assert list(dataset) == [(1,), (7,)]


def test_quoted_fields_keep_spaces_in_padded_file(write_file):
    rows = read_csv(write_file('a, b\n1,  x \n2, " y "\n'))
    assert [row["b"] for row in rows] == ["x", " y "]


@pytest.mark.parametrize("note", ["\n,,\nb,\n,b\n,b", "hi\na,b,c\nd,e,f\ng,h,i\nbye"])
def test_multiline_quoted_cell_does_not_affect_delimiter(write_file, note):
    assert list(read_csv(write_file(f'id|note\n1|"{note}"\n'))) == [{"id": 1, "note": note}]


def test_import_error_names_data_extra():
    result = run_script("""
        import sys, tfqueues.data
        sys.modules.update(pyarrow=None, fsspec=None)
        tfqueues.data.read_csv("table.csv")
    """)
    assert "tfqueues[data]" in result.stderr


def test_numeric_table_without_header_keeps_its_first_row(write_file):
    matrix = np.random.default_rng(0).normal(size=(30, 5))
    text = "".join(",".join(map(str, row)) + "\n" for row in matrix)
    (batch,) = read_csv(write_file(text)).batch(100)
    assert list(batch) == [f"column_{index}" for index in range(5)]
    np.testing.assert_array_equal(np.stack(list(batch.values()), 1), matrix)


@pytest.mark.parametrize("line_end", ["\n\n", "\r\r\n", "\r\n\r\n"])
def test_empty_lines_are_skipped_and_counted(write_file, line_end):
    text = line_end.join(["a,b", '1,"x\n\ny"', "2,z", "three,w", "4,v", ""])
    rows = iter(read_csv(write_file(text), dtypes={"a": int}))
    assert [next(rows), next(rows)] == [{"a": 1, "b": "x\n\ny"}, {"a": 2, "b": "z"}]
    with pytest.raises(errors.InvalidArgumentError, match="line 9: column 'a'"):
        next(rows)
    assert list(rows) == [{"a": 4, "b": "v"}]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("table.csv.bz2", lambda text: bz2.compress(text.encode())),
        ("table.csv.xz", lambda text: lzma.compress(text.encode())),
        ("table.txt", lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le")),
        ("table.txt", lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be")),
    ],
    ids=["bzip2", "xz", "utf-16-le", "utf-16-be"],
)
def test_compressed_or_utf16_file_needs_no_option(write_file, small_blocks, name, encode):
    dataset = read_csv(write_file(encode(format_csv([("id", "name", "price"), *ROWS * 5])), name))
    iterator, resumed = iter(dataset), iter(dataset)
    rows = [next(iterator) for _ in range(10)]
    resumed.load_state_dict(iterator.state_dict())
    assert [tuple(row.values()) for row in [*rows, *resumed]] == ROWS * 5


def test_truncated_bzip2_file_raises_data_loss_error(write_file):
    path = write_file(bz2.compress(CANONICAL_CSV.encode())[:-5], "table.csv.bz2")
    with pytest.raises(errors.DataLossError, match="truncated"):
        list(read_csv(path))
