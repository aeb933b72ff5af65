"""The fuzzer's properties, checked on seeded mutations of valid inputs."""

import random

import pytest
from fuzzing.record_properties import check_example, check_file_with_valid_header, make_seed_inputs


def iter_mutated_inputs(count):
    rng, originals = random.Random(0), make_seed_inputs()
    for _ in range(count):
        data = bytearray(rng.choice(originals))
        for _ in range(rng.randint(1, 3)):
            offset, other = rng.randrange(len(data) + 1), rng.choice(originals)
            patch = rng.choice(
                [b"", rng.randbytes(1), b"\xff" * 9, other[offset:], bytes([offset % 32])]
            )
            data[offset : offset + rng.choice([0, 1, 1, 1, 5, 999])] = patch
        yield bytes(data)


def test_mutated_examples_are_parsed_or_rejected():
    outcomes = [check_example(data) is None for data in iter_mutated_inputs(4000)]
    assert 100 < sum(outcomes) < 3900


def test_mutated_files_yield_valid_records_and_terminate():
    for data in iter_mutated_inputs(1000):
        check_file_with_valid_header(data)


def test_parsed_values_match_protobuf():
    example_class = pytest.importorskip("tensorflow").train.Example
    from google.protobuf.message import DecodeError

    compared_count = 0
    for data in iter_mutated_inputs(4000):
        if (decoded := check_example(data)) is None:
            continue
        try:
            message = example_class.FromString(data)
        except DecodeError:
            continue
        for name, feature in message.features.feature.items():
            kind = feature.WhichOneof("kind")
            expected = list(getattr(feature, kind).value) if kind else []
            assert repr(decoded[name].tolist()) == repr(expected)
            compared_count += 1
    assert compared_count > 100
