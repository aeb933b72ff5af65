"""Random sequences of calls give the same results as a plain model."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

import tfqueues as tfq
from tfqueues.errors import DeadlineExceededError

COLUMNS = {"tokens": ("int32", (None,)), "reward": ("int64", ()), "text": (str, ())}
TASKS = {"score": ["tokens"], "log": ["reward", "text"], "train": ["tokens", "reward"]}


@dataclass(eq=False)
class Group:
    group_id: object
    rows: list = field(default_factory=list)
    drop_reason: str | None = None


@dataclass(eq=False)
class Row:
    group: Group
    version: int
    values: dict
    states: dict  # "open", "leased" or "ended", by task.
    key: int = 0
    is_dropped: bool = False


class Model:
    """Recomputes everything from a list of rows."""

    def __init__(self, group_size, max_staleness):
        self.group_size, self.max_staleness = group_size, max_staleness
        self.rows, self.version, self.counts = [], 0, Counter()

    def is_incomplete(self, group):
        return not group.drop_reason and len(group.rows) < (self.group_size or 0)

    def put(self, values, group_ids, versions):
        new_groups, rows = {}, []
        for index, (group_id, version) in enumerate(zip(group_ids, versions, strict=True)):
            groups = [row.group for row in self.rows if row.group.group_id == group_id]
            group = next(filter(self.is_incomplete, groups), Group(group_id))
            if not self.group_size:
                group = new_groups.setdefault(group_id, group)
            columns = {name: rows[index] for name, rows in values.items()}
            rows.append(Row(group, version, columns, dict.fromkeys(TASKS, "open")))
            group.rows.append(rows[-1])
            self.rows.append(rows[-1])
        self.counts["added"] += len(rows)
        return rows

    def take(self, task, max_size, min_size, max_tokens):
        is_grouped = self.group_size and task == "train"
        groups = dict.fromkeys(row.group for row in self.rows)
        units = [group.rows for group in groups] if is_grouped else [[row] for row in self.rows]
        units = [
            unit
            for unit in sorted(units, key=lambda unit: unit[0].key)
            if len(unit) == (self.group_size if is_grouped else 1)
            and all(row.states[task] == "open" and {*TASKS[task]} <= {*row.values} for row in unit)
        ]
        if sum(map(len, units)) < min_size:
            return None
        rows = units[0]
        for unit in units[1:]:
            token_count = max_tokens and sum(len(row.values["tokens"]) for row in rows + unit)
            if len(rows + unit) > max_size or (max_tokens and token_count > max_tokens):
                break
            rows = rows + unit
        self.set_states(rows, task, "leased")
        return rows

    def set_states(self, rows, task, state):
        for row in rows:
            row.states[task] = state
            self.counts["returned"] += state == "open" and not row.group.drop_reason

    def discard(self, group_id):
        rows = [r for r in self.rows if r.group.group_id == group_id and not r.group.drop_reason]
        for row in rows:
            row.group.drop_reason = "discarded"
        return len(rows)

    def apply_drops(self):
        for row in self.rows:
            group = row.group
            age = self.version - min(member.version for member in group.rows)
            if self.max_staleness is not None and age > self.max_staleness:
                group.drop_reason = group.drop_reason or "stale"
            for task, state in row.states.items():
                if group.drop_reason and state == "open":
                    self.counts[group.drop_reason] += not row.is_dropped
                    row.states[task], row.is_dropped = "ended", True
        freed_rows = [row for row in self.rows if set(row.states.values()) == {"ended"}]
        self.counts["finished"] += sum(not row.is_dropped for row in freed_rows)
        self.rows = [row for row in self.rows if row not in freed_rows]

    def get_statistics(self):
        totals = ["added", "finished", "returned", "stale", "discarded"]
        return {name: self.counts[name] for name in totals} | {
            "size": len(self.rows),
            "incomplete": sum(self.is_incomplete(row.group) for row in self.rows),
            "leased": sum([*row.states.values()].count("leased") for row in self.rows),
            "nbytes": sum(
                4 * len(row.values.get("tokens", ()))
                + 8 * ("reward" in row.values)
                + ("text" in row.values and 24 + len(row.values["text"]))
                for row in self.rows
            ),
        }


def draw_values(rng, row_count):
    makers = {
        "tokens": lambda: [rng.randrange(99) for _ in range(rng.randrange(6))],
        "reward": lambda: rng.randrange(99),
        "text": lambda: "x" * rng.randrange(4),
    }
    names = rng.sample(list(COLUMNS), rng.randint(1, 3))
    return {name: [makers[name]() for _ in range(row_count)] for name in names}


def check_take(rng, store, model, leases):
    task = rng.choice(list(TASKS))
    limits = {
        "max_size": rng.choice([6, 7, 99]),
        "min_size": rng.choice([1, 1, 4]),
        "max_tokens": None if task == "log" else rng.choice([None, 4, 20]),
    }
    if (rows := model.take(task, **limits)) is None:
        with pytest.raises(DeadlineExceededError):
            store.take_samples(task, **limits, timeout=0)
        return
    batch = store.take_samples(task, **limits, timeout=0)
    assert batch.keys.tolist() == [row.key for row in rows]
    assert batch.versions.tolist() == [row.version for row in rows]
    assert batch.groups == [row.group.group_id for row in rows]
    for name in TASKS[task]:
        values = [row.tolist() if name == "tokens" else row for row in batch[name]]
        assert values == [row.values[name] for row in rows]
    leases.append((batch, task, rows))


@pytest.mark.parametrize("get_interface", [lambda store: store, tfq.share], ids=["local", "shared"])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("tolerate_pauses")
def test_random_calls_match_model(seed, get_interface):
    rng = random.Random(seed)
    group_size, max_staleness = [None, 2, 3][seed % 3], [None, 1][seed // 3]
    sizes = group_size and {"train": group_size}
    store = tfq.SampleStore(None, COLUMNS, TASKS, group_size=sizes, max_staleness=max_staleness)
    store, model = get_interface(store), Model(group_size, max_staleness)
    all_rows, leases = [], []
    for _ in range(300):
        [action] = rng.choices(
            ["put", "update", "take", "end", "discard", "advance", "reload"], [6, 8, 9, 9, 1, 1, 2]
        )
        if action == "put":
            row_count = rng.randrange(5)
            values = draw_values(rng, row_count)
            group_ids = [rng.choice([0, 1, "a", b"a"]) for _ in range(row_count)]
            versions = [max(model.version - rng.choice([0] * 6 + [1, 2]), 0) for _ in group_ids]
            keys = store.put_samples(values, group_ids, versions)
            for row, key in zip(model.put(values, group_ids, versions), keys, strict=True):
                row.key = key
                all_rows.append(row)
        elif action == "update" and all_rows:
            rows = rng.choices(rng.choice([all_rows, model.rows or all_rows]), k=rng.randint(1, 8))
            values = draw_values(rng, len(rows))
            store.update_samples([row.key for row in rows], values)
            for index, row in enumerate(rows):
                for name in () if row.group.drop_reason else values:
                    row.values.setdefault(name, values[name][index])
        elif action == "take":
            check_take(rng, store, model, leases)
        elif action == "end" and leases:
            batch, task, rows = leases.pop(rng.randrange(len(leases)))
            is_finished = rng.random() < 0.7
            batch.finish() if is_finished else batch.release()
            model.set_states(rows, task, "ended" if is_finished else "open")
        elif action == "discard":
            group_id = rng.choice([0, 1, "a", b"a"])
            assert store.discard_group(group_id) == model.discard(group_id)
        elif action == "advance":
            model.version += 1
            store.set_version(model.version)
        elif action == "reload" and not leases:
            store.load_state_dict(store.state_dict())
            for group in {row.group for row in model.rows}:  # A state has only the stored rows.
                for row in group.rows:
                    if row not in model.rows:
                        row.version = math.inf
        model.apply_drops()
        expected, statistics = model.get_statistics(), store.statistics()
        assert {name: getattr(statistics, name) for name in expected} == expected
