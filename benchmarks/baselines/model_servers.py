"""Servers of the search example's embedding model: `model_servers.py NAME PORT BATCH_SIZE FORM`.

Each has one single-threaded model worker for each core, and binds only 127.0.0.1. FORM is "padded"
for the stock model, or "unpadded" for the example's function.
"""

import asyncio
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

WORKER_COUNT = len(os.sched_getaffinity(0))
MAX_WAIT_MILLISECONDS = 2


def load_model():
    """Return a function that embeds a list of texts as one batch."""
    import numpy as np
    import search_models as models
    import torch

    torch.set_num_threads(1)
    options = {"truncation": True, "max_length": models.MAX_LENGTH}

    def embed_unpadded(texts):
        ids = models.tokenizer(texts, **options)["input_ids"]
        return models.embed(np.concatenate(ids), np.array(list(map(len, ids)))).tolist()

    @torch.inference_mode()
    def embed_padded(texts):
        inputs = models.tokenizer(texts, padding=True, return_tensors="pt", **options)
        tokens = models.embedder(**inputs).last_hidden_state
        return models.normalize((tokens * inputs["attention_mask"][..., None]).sum(1)).tolist()

    if BATCH_FORM == "unpadded":
        return embed_unpadded
    models.embedder.set_attn_implementation("sdpa")
    return embed_padded


def serve_tfqueues(port, _):
    import uvicorn
    from pydantic_core import from_json, to_json
    from search_models import embed, make_batcher, tokenize_text
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    batcher = make_batcher(embed, tokenize_text, concatenate=True)

    @asynccontextmanager
    async def lifespan(_):
        async with batcher:
            yield

    async def embed_text(request):
        row = await batcher(from_json(await request.body())["text"])
        return Response(to_json(row.tolist()), media_type="application/json")

    app = Starlette(routes=[Route("/embed", embed_text, methods=["POST"])], lifespan=lifespan)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


def serve_litserve(port, batch_size):
    from litserve import LitServer

    api = EmbeddingApi(
        max_batch_size=batch_size,
        batch_timeout=MAX_WAIT_MILLISECONDS / 1000 if batch_size > 1 else 0.0,
        api_path="/embed",
    )
    server = LitServer(api, accelerator="cpu", workers_per_device=WORKER_COUNT, timeout=False)
    server.run(
        "127.0.0.1", port, num_api_servers=1, log_level="warning", generate_client_file=False
    )


def serve_mosec(port, batch_size):
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", str(port), "--timeout", "60000"]
    sys.argv += ["--log-level", "error"]
    server = mosec.Server()
    server.append_worker(
        EmbeddingWorker,
        num=WORKER_COUNT,
        max_batch_size=batch_size,
        max_wait_time=MAX_WAIT_MILLISECONDS,
        route="/embed",
    )
    server.run()


def serve_ray(port, batch_size):
    os.environ.update(
        RAY_SERVE_THROUGHPUT_OPTIMIZED="1",
        RAY_SERVE_ENABLE_DIRECT_INGRESS="0",  # Direct ingress needs a load balancer.
        RAY_SERVE_CONTROL_LOOP_INTERVAL_S="0.5",
        RAY_SERVE_METRICS_EXPORT_INTERVAL_MS="10000",
    )
    from support.ray_cluster import start_loopback_cluster

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_loopback_cluster() as cluster:
        from ray import serve

        cluster.kill("far")

        @serve.deployment(
            num_replicas=WORKER_COUNT,
            max_ongoing_requests=64,
            logging_config={"enable_access_log": False},
        )
        class EmbeddingDeployment:
            def __init__(self):
                from ray.serve._private import replica

                # After this method, the replica would bind its gRPC server to all interfaces.
                bind_server = replica.add_port_to_grpc_server
                replica.add_port_to_grpc_server = lambda server, _: bind_server(
                    server, "127.0.0.1:0"
                )
                self.embed_texts, self.pool = load_model(), ThreadPoolExecutor(1)

            async def run_model(self, texts):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self.pool, self.embed_texts, texts)

            @serve.batch(
                max_batch_size=batch_size, batch_wait_timeout_s=MAX_WAIT_MILLISECONDS / 1e3
            )
            async def embed_batched(self, texts):
                return await self.run_model(texts)

            async def __call__(self, request):
                from pydantic_core import to_json
                from starlette.responses import Response

                text = (await request.json())["text"]
                if batch_size > 1:
                    row = await self.embed_batched(text)
                else:
                    [row] = await self.run_model([text])
                return Response(to_json(row), media_type="application/json")

        serve.start("HeadOnly", {"host": "127.0.0.1", "port": port})
        serve.run(EmbeddingDeployment.bind(), route_prefix="/embed")
        signal.pause()


# The spawned workers of a peer import this file, and need its class but no other peer.
if __name__ == "__main__":
    os.environ.update(MODEL_SERVER_NAME=sys.argv[1], MODEL_SERVER_FORM=sys.argv[4])
SERVER_NAME, BATCH_FORM = os.environ["MODEL_SERVER_NAME"], os.environ["MODEL_SERVER_FORM"]
if SERVER_NAME == "litserve":
    from litserve import LitAPI

    class EmbeddingApi(LitAPI):
        def setup(self, device):
            self.embed_texts = load_model()

        def decode_request(self, request):
            return request["text"]

        def predict(self, texts):
            return (
                self.embed_texts([texts])[0] if isinstance(texts, str) else self.embed_texts(texts)
            )

elif SERVER_NAME == "mosec":
    import mosec

    class EmbeddingWorker(mosec.Worker):
        def __init__(self):
            super().__init__()
            self.embed_texts = load_model()

        def forward(self, requests):
            if isinstance(requests, dict):
                return self.embed_texts([requests["text"]])[0]
            return self.embed_texts([request["text"] for request in requests])


if __name__ == "__main__":
    servers = {
        "tfqueues": serve_tfqueues,
        "litserve": serve_litserve,
        "mosec": serve_mosec,
        "ray": serve_ray,
    }
    servers[SERVER_NAME](int(sys.argv[2]), int(sys.argv[3]))
