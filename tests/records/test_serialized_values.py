"""String records, cyclic values and dataclasses in Examples and checkpoint files."""

import dataclasses

import numpy as np
import pytest

import tfqueues as tfq
from tfqueues.errors import InvalidArgumentError
from tfqueues.records import FixedLenFeature


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    observation: np.ndarray
    reward: float


@dataclasses.dataclass
class Episode:
    steps: list

    def __post_init__(self):
        self.steps = self.steps[1:]
        self.step_count = len(self.steps)


def test_str_record_is_parsed_as_utf8():
    record = tfq.records.serialize_example({"name": "é"})
    text, expected = record.decode(), "é".encode()
    features = {"name": FixedLenFeature([], "string")}
    for batch in [text, record], np.array([text, text]), [bytearray(record), np.str_(text)]:
        assert tfq.records.parse_example(batch, features)["name"].tolist() == [expected] * 2
    assert tfq.records.parse_single_example(text, features) == {"name": expected}
    assert tfq.records.parse_single_sequence_example(text, features)[0] == {"name": expected}
    assert tfq.records.decode_example(text)["name"].tolist() == [expected]
    dataset = tfq.data.Dataset.range(2).map(lambda _: text)
    parsed = dataset.apply(tfq.data.parse_example_dataset(features))
    assert list(parsed) == [{"name": expected}] * 2


def test_cyclic_value_is_rejected(tmp_path):
    first, second = [], []
    first += [first, second]
    second += [first, second]
    with pytest.raises(InvalidArgumentError, match="'x': the value contains itself"):
        tfq.records.serialize_example({"x": first})
    with pytest.raises(InvalidArgumentError, match="'x': the value contains itself"):
        tfq.records.serialize_sequence_example({}, {"x": first})
    episode = Episode([])
    episode.steps.append(episode)
    with pytest.raises(InvalidArgumentError, match=r"state\[0\]: the value contains"):
        tfq.save(tmp_path / "state", first)
    with pytest.raises(InvalidArgumentError, match=r"state\['steps'\]\[0\]: the value contains"):
        tfq.save(tmp_path / "state", episode)
    assert not list(tmp_path.iterdir())


def test_dataclasses_round_trip(tmp_path):
    step = Step(np.arange(3), 0.5)
    tfq.save(tmp_path / "state", Episode([step] * 3))
    episode = tfq.load(tmp_path / "state")
    assert type(episode) is Episode
    assert episode.step_count == 2
    assert [(type(step), step.observation.tolist(), step.reward) for step in episode.steps] == [
        (Step, [0, 1, 2], 0.5)
    ] * 2


def test_dataclass_with_missing_class_keeps_name_and_fields(tmp_path):
    @dataclasses.dataclass
    class Point:
        x: int
        y: int

    tfq.save(tmp_path / "state", Point(1, 2))
    point = tfq.load(tmp_path / "state")
    assert type(point).__name__ == "Point"
    assert dataclasses.asdict(point) == {"x": 1, "y": 2}
