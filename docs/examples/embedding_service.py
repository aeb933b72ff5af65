"""Sentence embeddings over HTTP. Concurrent requests share batches of similar lengths.

uvicorn --app-dir docs/examples embedding_service:app
curl localhost:8000/embed --json '{"text": "Queues move tensors."}'
"""

from contextlib import asynccontextmanager

import numpy as np
import torch
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from transformers import AutoModel, AutoTokenizer

import tfqueues as tfq

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModel.from_pretrained(MODEL).eval()


class Query(BaseModel):
    text: str = Field(max_length=10_000)


class Embedding(BaseModel):
    embedding: list[float]


def tokenize(text):
    ids = np.array(tokenizer(text, truncation=True, max_length=MAX_TOKENS)["input_ids"])
    return {"ids": ids, "mask": np.ones_like(ids)}


@torch.inference_mode()
def embed(ids, mask):
    """Return the normalized mean of the token embeddings. Padding has a mask of 0."""
    tokens = model(input_ids=ids, attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((tokens * mask[..., None]).sum(1))


session = tfq.Session(embed, engine="torch")


@asynccontextmanager
async def lifespan(app):
    async with tfq.async_.Batcher(
        session,
        max_batch_size=32,
        max_wait=0.002,
        example=tokenize(""),
        buckets=[8, 12, 16, 24, 32, 48, 64, 128],
        max_tokens=2048,
        when_full="reject",
    ) as app.state.batcher:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/embed")
async def embed_text(query: Query) -> Embedding:
    try:
        row = await app.state.batcher(tokenize(query.text), timeout=30)
    except (tfq.errors.ResourceExhaustedError, TimeoutError) as error:
        raise HTTPException(503, "The service is overloaded.") from error
    return Embedding(embedding=row.tolist())


@app.get("/statistics")
async def get_statistics() -> tfq.async_.BatcherStatistics:
    return app.state.batcher.statistics()
