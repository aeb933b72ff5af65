"""The model process of search_service.py: an embedding model and a reranker, shared by name."""

import gc
import os
import signal

import numpy as np
import torch
from torch.nn.functional import normalize, scaled_dot_product_attention
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import tfqueues as tfq

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SERVICE_NAME = os.environ.get("SERVICE_NAME", "search")
MAX_LENGTH, MAX_TOKENS = 256, 512


def attend_unpadded(module, query, key, value, mask, lengths, scaling, **_):
    """Compute attention separately for each of the concatenated texts."""
    texts = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
    outputs = [scaled_dot_product_attention(*tensors, scale=scaling) for tensors in texts]
    return torch.cat(outputs, 2).transpose(1, 2), None


AttentionInterface.register("unpadded", attend_unpadded)
# Both models have the same vocabulary.
tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
embedder = AutoModel.from_pretrained(EMBEDDER, attn_implementation="unpadded").eval()
# Otherwise, a full garbage collection traverses these libraries, and pauses every thread.
gc.freeze()


def tokenize_text(text):
    return np.array(tokenizer.encode(text, truncation=True, max_length=MAX_LENGTH))


def tokenize_pair(pair):
    inputs = tokenizer(*pair, truncation=True, max_length=MAX_LENGTH)
    return {name: np.array(values) for name, values in inputs.items()}


@torch.inference_mode()
def embed(ids, lengths):
    """Return the normalized mean of each text's token embeddings. `ids` has no padding."""
    lengths = lengths.tolist()
    positions = torch.cat([torch.arange(length) for length in lengths])
    output = embedder(torch.as_tensor(ids)[None], position_ids=positions[None], lengths=lengths)
    texts = output.last_hidden_state[0].split(lengths)
    return normalize(torch.stack([tokens.sum(0) for tokens in texts]))


def make_batcher(fn, preprocess, **options):
    # On a CPU, one small batch on each core is faster than one large batch on all cores.
    torch.set_num_threads(1)
    return tfq.async_.Batcher(
        fn,
        max_batch_size=64,
        max_tokens=MAX_TOKENS,
        preprocess=preprocess,
        concurrency=len(os.sched_getaffinity(0)),
        backlog=1024,
        when_full="reject",
        latency_target=1.0,
        name=fn.__name__,
        **options,
    )


def main():
    reranker = AutoModelForSequenceClassification.from_pretrained(RERANKER).eval()

    @torch.inference_mode()
    def rerank(batch):
        """Return the score of each pair. The pairs are padded, and padding has a mask of 0."""
        inputs = {name: torch.as_tensor(values) for name, values in batch.items()}
        return reranker(**inputs).logits[:, 0]

    with (
        make_batcher(embed, tokenize_text, concatenate=True) as embeddings,
        make_batcher(rerank, tokenize_pair) as scores,
    ):
        tfq.share(embeddings, f"{SERVICE_NAME}-embed")
        tfq.share(scores, f"{SERVICE_NAME}-rerank")
        signal.pause()


if __name__ == "__main__":
    main()
