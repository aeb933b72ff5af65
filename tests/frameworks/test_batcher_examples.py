"""The services and the text generator in docs/examples, on their real models."""

import asyncio
import importlib.util
import json
import secrets
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.http_server import EXAMPLES_DIRECTORY, embed_all, make_sentences, serve_application
from support.waiting import wait_until

import tfqueues as tfq

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "transformers", "fastapi", "uvicorn"])),
        reason="torch, transformers, fastapi or uvicorn is not installed",
    ),
]


@pytest.fixture(scope="module")
def service():
    """Yield the port of a server with two workers, and a handle of its embedding Batcher."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SERVICE_NAME", name := secrets.token_hex(8))
        patch.setenv("WEB_CONCURRENCY", "2")
        models = subprocess.Popen([sys.executable, EXAMPLES_DIRECTORY / "search_models.py"])
        try:
            with serve_application("search_service:app") as port:
                yield port, tfq.connect(f"{name}-embed", timeout=120)
        finally:
            models.terminate()
            models.wait()


def post_json(port, path, **fields):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}",
        json.dumps(fields).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def test_concurrent_lists_equal_single_texts(service):
    port, embedder = service
    texts = [*make_sentences(29), "", "naïve 東京", "word " * 1000]
    expected = [embedder.call(text) for text in texts]
    earlier = embedder.statistics()
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(
            lambda at: post_json(port, "/embed", texts=texts[at : at + 8]), range(0, 32, 8)
        )
        np.testing.assert_allclose(np.concatenate(list(parts)), expected, atol=1e-5)
    assert (embedder.statistics() - earlier).batches < len(texts)


def test_reranker_prefers_the_relevant_document(service):
    documents = ["Bread is baked in an oven.", "Paris is the capital of France.", "Cats sleep."]
    scores = post_json(service[0], "/rerank", query="capital of France", documents=documents)
    assert np.argmax(scores) == 1


def test_overload_is_rejected_whole(service):
    port, embedder = service
    earlier = embedder.statistics()
    with pytest.raises(urllib.error.HTTPError, match="503") as error:
        post_json(port, "/embed", texts=["text"] * 2000)
    error.value.close()
    assert (embedder.statistics() - earlier).batched == 0


def test_disconnection_cancels_remaining_items(service):
    port, embedder = service
    earlier, body = embedder.statistics(), json.dumps({"texts": ["word " * 100] * 200})
    with socket.create_connection(("127.0.0.1", port)) as connection:
        head = "POST /embed HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: embedder.statistics().waiting)
    wait_until(lambda: not embedder.statistics().waiting)
    assert (embedder.statistics() - earlier).withdrawn > 100


def test_streamed_tokens_equal_unbatched_greedy_generation():
    program = """
import asyncio, json, torch
from generate_text import encode_prompt, generate_all, model
torch.set_num_threads(1)
prompts = {"The queue was": 9, "": 3, "Once upon a time, in a small village,": 6, "1, 2,": 5}
requests = [{"prompt": prompt, "max_tokens": count} for prompt, count in prompts.items()]
expected = []
for prompt, count in prompts.items():
    ids = torch.tensor([encode_prompt(prompt)])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    expected.append(output[0, ids.shape[1] :].tolist())
print(json.dumps([asyncio.run(generate_all(requests, 3)), expected]))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=EXAMPLES_DIRECTORY)
    streamed, expected = json.loads(output)
    assert streamed == expected
    assert list(map(len, streamed)) == [9, 3, 6, 5]


def test_embedding_service_returns_same_embeddings_with_and_without_batching(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("WEB_CONCURRENCY", "1")  # The `service` fixture may have set it to 2.
    texts = [*make_sentences(125), "", "naïve 東京", "word " * 1000]

    def fetch_embeddings(client_count):
        responses = asyncio.run(embed_all(port, texts, client_count))
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/statistics") as response:
            batch_count = json.load(response)["batches"]
        return np.array([json.loads(body)["embedding"] for body, _ in responses]), batch_count

    with serve_application("embedding_service:app") as port:
        unbatched, unbatched_count = fetch_embeddings(client_count=1)
        batched, total_count = fetch_embeddings(client_count=64)
    assert (unbatched.shape, unbatched_count) == ((128, 384), 128)
    assert total_count - unbatched_count < 64
    np.testing.assert_allclose(batched, unbatched, atol=1e-5)
    assert len(np.unique(unbatched.round(3), axis=0)) == len(set(texts))
