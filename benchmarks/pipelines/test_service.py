"""The embedding service under uvicorn, with clients on loopback that each send in a loop."""

import asyncio
import os
from pathlib import Path

import numpy as np
import pytest
from support.http_server import EXAMPLES_DIRECTORY, embed_all, make_sentences, serve_application

CLIENTS = 128


@pytest.mark.parametrize(
    ("name", "application", "target"),
    [
        ("tfqueues", "embedding_service:app", None),
        ("unbatched", "services:unbatched_app", 2),
        ("batched", "services:batched_app", 1),
    ],
    ids=["tfqueues", "unbatched", "batched"],
)
def test_service(measure_throughput, add_remark, monkeypatch, name, application, target):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES_DIRECTORY), prepend=os.pathsep)
    texts, rounds = make_sentences(512), []

    def run_round():
        rounds.append([seconds for _, seconds in asyncio.run(embed_all(port, texts, CLIENTS))])

    with serve_application(application, Path(__file__).parents[1] / "baselines") as port:
        measure_throughput(
            "embedding service", name, lambda: run_round, len(texts), target, rounds=2
        )
    # The first of several rounds is the warm-up.
    p50, p99 = 1000 * np.percentile(rounds[1:] or rounds, [50, 99])
    add_remark(f"Embedding service, {name}: p50 {p50:.0f} ms, p99 {p99:.0f} ms.")
