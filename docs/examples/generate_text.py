"""Streaming greedy generation, in which prompts join and leave the batch between steps.

python docs/examples/generate_text.py "The queue was" "Once upon a time, there"
"""

import asyncio
import sys

import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tfqueues as tfq

MODEL = "distilbert/distilgpt2"
# Requests join and leave between calls, and each call stacks their caches once.
STEPS_PER_CALL = 4

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL).eval()


def encode_prompt(prompt):
    return [tokenizer.bos_token_id, *tokenizer.encode(prompt)]


def slice_cache(cache, row, length):
    """Return the keys and values of one request in each layer, without the padding."""
    return [
        (layer.keys[row, :, -length:], layer.values[row, :, -length:]) for layer in cache.layers
    ]


def stack_caches(states):
    """Return the cache and attention mask of a batch, padded on the left."""
    lengths = torch.tensor([len(state["ids"]) - 1 for state in states])
    width, cache = int(lengths.max()), DynamicCache()
    for index, pairs in enumerate(zip(*(state["cache"] for state in states), strict=True)):
        keys, values = (
            torch.stack([pad(tensor, (0, 0, width - tensor.shape[1], 0)) for tensor in tensors])
            for tensors in zip(*pairs, strict=True)
        )
        cache.update(keys, values, index)
    return cache, (torch.arange(width) >= width - lengths[:, None]).long()


@torch.inference_mode()
def generate(batch, states, sent_items):
    """Yield each request's next tokens. A state's cache covers all of its tokens but the last."""
    for row, state in enumerate(states):
        if not state:  # The request is new, or restarts because another one has failed.
            prompt_ids = encode_prompt(batch["prompt"][row])
            ids, cache = [*prompt_ids, *sent_items[row]], DynamicCache()
            model.base_model(torch.tensor([ids]), cache)
            cache.crop(-1)
            stop = len(prompt_ids) + batch["max_tokens"][row]
            state.update(ids=ids, stop=stop, cache=slice_cache(cache, 0, len(ids)))
    cache, mask = stack_caches(states)
    for _ in range(STEPS_PER_CALL):
        mask = pad(mask, (0, 1), value=1)
        logits = model(
            torch.tensor([state["ids"][-1:] for state in states]),
            cache,
            attention_mask=mask,
            position_ids=mask.sum(1, keepdim=True) - 1,
        ).logits
        rows = []
        for state, token in zip(states, logits[:, -1].argmax(-1).tolist(), strict=True):
            has_ended = token == tokenizer.eos_token_id or len(state["ids"]) >= state["stop"]
            state["ids"].append(token)
            rows.append(tfq.async_.END_OF_STREAM if has_ended else token)
        yield rows
    for row, state in enumerate(states):
        state["cache"] = slice_cache(cache, row, len(state["ids"]) - 1)


async def generate_all(requests, max_batch_size=8):
    """Return the tokens that follow each prompt."""

    async def collect_tokens(request):
        return [token async for token in batcher.stream(request)]

    async with tfq.async_.Batcher(generate, max_batch_size) as batcher:
        return await asyncio.gather(*map(collect_tokens, requests))


if __name__ == "__main__":
    requests = [{"prompt": prompt, "max_tokens": 30} for prompt in sys.argv[1:]]
    for request, tokens in zip(requests, asyncio.run(generate_all(requests)), strict=True):
        print(request["prompt"] + tokenizer.decode(tokens))
