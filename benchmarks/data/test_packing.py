"""Complete epochs over token files to packed batches, against Grain, LitData and datasets."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from benchmarks.baselines import packed_loaders
from benchmarks.baselines.packed_loaders import BATCH_SIZE, LENGTH
from tfqueues.data import read_jsonl, read_parquet

pa = pytest.importorskip("pyarrow")
pc = pytest.importorskip("pyarrow.compute")
pq = pytest.importorskip("pyarrow.parquet")

FILE_COUNT = 8
DOCUMENTS_PER_FILE = 4000
VOCABULARY_SIZE = 50_257
WORKERS = 2
TARGET = 3


@pytest.fixture(scope="module", params=["Parquet", "JSONL"])
def token_files(request, tmp_path_factory):
    """Return the label, the paths and the token count of each file. Lengths are log-normal."""
    directory, rng = tmp_path_factory.mktemp("tokens"), np.random.default_rng(0)
    paths, token_counts = [], []
    for index in range(FILE_COUNT):
        ends = np.cumsum(rng.lognormal(6, 1, DOCUMENTS_PER_FILE).astype(int) + 1)
        tokens = (VOCABULARY_SIZE ** rng.random(ends[-1])).astype(np.int32)  # Zipf's law.
        documents = pa.ListArray.from_arrays(np.append(0, ends), tokens)
        path = directory / f"{index}.{request.param.lower()}"
        if request.param == "Parquet":
            pq.write_table(pa.table({"input_ids": documents}), path, row_group_size=1000)
        else:
            texts = pc.binary_join(documents.cast(pa.list_(pa.string())), ", ").to_pylist()
            path.write_text("".join(f'{{"input_ids": [{text}]}}\n' for text in texts))
        paths.append(str(path))
        token_counts.append(len(tokens))
    return request.param, paths, token_counts


@pytest.fixture
def measure_packing(measure_throughput, add_remark, token_files):
    file_format, paths, token_counts = token_files

    def measure(name, make_loader, target, rounds=3, file_count=FILE_COUNT, excludes_start=False):
        iterate_batches = make_loader(paths[:file_count])
        token_count, fill_rates = sum(token_counts[:file_count]), []

        def check_batches(batches):
            masks = [batch["segment_ids"] != 0 for batch in batches]
            assert sum(map(np.count_nonzero, masks)) == token_count
            fill_rates.append(token_count / sum(mask.size for mask in masks))

        def prepare_round():
            batches = iterate_batches()
            if not fill_rates:  # The warm-up round.
                return partial(check_batches, batches)
            if excludes_start:
                next(batches)
            return lambda: sum(1 for _ in batches)

        workload = f"{file_format} tokens to packed batches"
        measure_throughput(workload, name, prepare_round, token_count, target, rounds)
        if file_format == "Parquet" and name in ("tfqueues", "LitData", "Grain"):
            add_remark(f"The rows of {name} are {fill_rates[0]:.2%} full.")
        return fill_rates[0]

    return measure


def test_tfqueues(measure_packing, token_files):
    read = read_parquet if token_files[0] == "Parquet" else read_jsonl

    def make_loader(paths):
        return read(paths, workers=WORKERS).pack_sequences(LENGTH).batch(BATCH_SIZE).__iter__

    assert measure_packing("tfqueues", make_loader, None, rounds=9) > 0.99


@pytest.mark.parametrize(
    ("name", "worker_count", "is_streaming", "target"),
    [
        ("datasets, streaming", WORKERS, True, TARGET),
        ("datasets, from its Arrow cache", WORKERS, False, TARGET),
        ("datasets, streaming, no worker processes", 0, True, None),
    ],
    ids=["streaming", "cached", "no workers"],
)
def test_hugging_face(
    measure_packing, token_files, tmp_path, name, worker_count, is_streaming, target
):
    if token_files[0] == "JSONL" and not worker_count:
        pytest.skip("Worker processes make JSONL faster.")
    pytest.importorskip("torch")
    # Otherwise `load_dataset` reports each use of a builder to a server.
    pytest.importorskip("datasets").config.HF_HUB_OFFLINE = True
    make_loader = partial(
        packed_loaders.make_hugging_face_loader,
        worker_count=worker_count,
        cache_directory=str(tmp_path),
        is_streaming=is_streaming,
    )
    measure_packing(name, make_loader, target, rounds=3 if token_files[0] == "Parquet" else 1)


def test_arrow_decoding(measure_throughput, token_files):
    """Measure the part of the work that every reader on pyarrow does."""
    file_format, paths, token_counts = token_files
    if file_format != "Parquet":
        pytest.skip("read_jsonl does not use pyarrow.")

    def decode_file(path):
        return sum(map(len, pq.ParquetFile(path).iter_batches(500, use_threads=False)))

    def run_round():
        with ThreadPoolExecutor(WORKERS) as pool:
            assert sum(pool.map(decode_file, paths)) == FILE_COUNT * DOCUMENTS_PER_FILE

    workload, name = "Parquet tokens to packed batches", "pyarrow on 2 threads, only decoding"
    measure_throughput(workload, name, lambda: run_round, sum(token_counts))


def test_litdata(measure_packing, token_files):
    if token_files[0] != "Parquet":
        pytest.skip("LitData streams only Parquet and its own format.")
    pytest.importorskip("polars")
    pytest.importorskip("litdata")
    make_loader = partial(packed_loaders.make_litdata_loader, worker_count=WORKERS)
    measure_packing("LitData", make_loader, TARGET, rounds=1)


def test_grain(measure_packing, token_files):
    if token_files[0] != "Parquet":
        pytest.skip("Grain has no JSONL reader.")
    pytest.importorskip("grain")
    make_loader = partial(packed_loaders.make_grain_loader, worker_count=WORKERS)
    measure_packing("Grain", make_loader, TARGET, 1, file_count=2, excludes_start=True)
