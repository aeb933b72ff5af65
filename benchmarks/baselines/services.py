"""The embedding example's model and schema, served unbatched and through `batched`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import batched.aio
from batched.types import PriorityStrategy
from embedding_service import MAX_TOKENS, Embedding, Query, embed, tokenizer
from fastapi import FastAPI

unbatched_app, batched_app = FastAPI(), FastAPI()
# Running one request at a time is faster than running several that compete for cores.
pool = ThreadPoolExecutor(1)


def embed_texts(texts):
    inputs = tokenizer(
        texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
    )
    return embed(inputs["input_ids"], inputs["attention_mask"]).tolist()


# Requests are sorted by length, so that batches need less padding.
embed_batched = batched.aio.dynamically(
    embed_texts,
    batch_size=32,
    timeout_ms=2,
    small_batch_threshold=0,
    priority_strategy=PriorityStrategy.LENGTH,
)


@unbatched_app.post("/embed")
async def serve_unbatched(query: Query) -> Embedding:
    [row] = await asyncio.get_running_loop().run_in_executor(pool, embed_texts, [query.text])
    return Embedding(embedding=row)


@batched_app.post("/embed")
async def serve_batched(query: Query) -> Embedding:
    return Embedding(embedding=await embed_batched(query.text))
