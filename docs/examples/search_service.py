"""Embeddings and reranking over HTTP. The server's workers share one model process.

python docs/examples/search_models.py &
uvicorn --app-dir docs/examples --workers 2 search_service:app
curl localhost:8000/embed --json '{"texts": ["Queues move tensors."]}'
"""

import asyncio
import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel

import tfqueues as tfq

SERVICE_NAME = os.environ.get("SERVICE_NAME", "search")
TIMEOUT_SECONDS = 30


class EmbedQuery(BaseModel):
    texts: list[str]


class RerankQuery(BaseModel):
    query: str
    documents: list[str]


@asynccontextmanager
async def lifespan(app):
    app.state.embedder = tfq.connect(f"{SERVICE_NAME}-embed", timeout=300)
    app.state.reranker = tfq.connect(f"{SERVICE_NAME}-rerank", timeout=300)
    yield


app = FastAPI(lifespan=lifespan)


async def compute_rows(batcher, items, request):
    """Return the result of each item. If the client disconnects, the rest are not computed."""
    call = asyncio.create_task(batcher.map(items, timeout=TIMEOUT_SECONDS))
    # The body has been read, so the next message is the disconnection.
    disconnection = asyncio.create_task(request.receive())
    try:
        await asyncio.wait([call, disconnection], return_when=asyncio.FIRST_COMPLETED)
        if not call.done():
            raise HTTPException(499, "The client has disconnected.")
        return [row.tolist() for row in call.result()]
    except (tfq.errors.ResourceExhaustedError, tfq.errors.UnavailableError, TimeoutError) as error:
        raise HTTPException(503, "The service is overloaded or restarting.") from error
    finally:
        call.cancel()
        disconnection.cancel()


@app.post("/embed")
async def embed_texts(query: EmbedQuery, request: Request) -> list[list[float]]:
    return await compute_rows(app.state.embedder, query.texts, request)


@app.post("/rerank")
async def score_documents(query: RerankQuery, request: Request) -> list[float]:
    pairs = [(query.query, document) for document in query.documents]
    return await compute_rows(app.state.reranker, pairs, request)
