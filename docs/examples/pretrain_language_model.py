"""Pre-trains a small language model for one epoch on mixed Parquet and JSON Lines shards.

Kill the job at any time and start it again with another number of processes. It continues from its
last checkpoint with the same batches, and so with the same losses:

    torchrun --nproc-per-node 2 pretrain_language_model.py run
    torchrun --nproc-per-node 3 pretrain_language_model.py run
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import nn

from tfqueues.data import Dataset, read_jsonl, read_parquet

VOCABULARY_SIZE = 64
ROW_LENGTH = 32
WIDTH = 32
HEAD_COUNT = 2
GLOBAL_BATCH_SIZE = 12
CHECKPOINT_INTERVAL = 10


def write_corpus(directory):
    """Write shards of documents that count upward: by 1 in Parquet, and by 3 in JSON Lines."""
    rng = np.random.default_rng(0)

    def make_documents(count, step):
        starts, lengths = rng.integers(VOCABULARY_SIZE, size=count), rng.integers(1, 40, count)
        return [
            ((start + step * np.arange(length)) % VOCABULARY_SIZE).tolist()
            for start, length in zip(starts, lengths, strict=True)
        ]

    directory.mkdir(parents=True)
    for index in range(3):
        table = pa.table({"input_ids": make_documents(300, 1)})
        pq.write_table(table, directory / f"web-{index}.parquet", row_group_size=25)
        lines = [json.dumps({"input_ids": tokens}) + "\n" for tokens in make_documents(100, 3)]
        (directory / f"code-{index}.jsonl").write_text("".join(lines))


def make_dataset(directory, world_size, rank):
    web = read_parquet(directory / "web-*.parquet").shuffle(1000, seed=0)
    code = read_jsonl(directory / "code-*.jsonl").shuffle(1000, seed=1)
    return (
        Dataset.sample_from_datasets([web, code], [0.75, 0.25], seed=2)
        .filter(lambda document: len(document["input_ids"]) >= 4)
        .pack_sequences(ROW_LENGTH)
        .distribute(world_size, rank)
        .batch(GLOBAL_BATCH_SIZE // world_size, drop_remainder=True)
        .prefetch(2)
    )


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.positions = nn.Embedding(ROW_LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEAD_COUNT, 2 * WIDTH, 0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE)

    def forward(self, input_ids, position_ids, segment_ids):
        """Return the sum of the next-token losses. A token attends only to its own document."""
        is_future = torch.ones(ROW_LENGTH, ROW_LENGTH, dtype=torch.bool).triu(1)
        is_masked = is_future | (segment_ids[:, :, None] != segment_ids[:, None, :])
        states = self.tokens(input_ids) + self.positions(position_ids)
        logits = self.head(self.layer(states, is_masked.repeat_interleave(HEAD_COUNT, 0)))
        has_target = (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] > 0)
        targets = input_ids[:, 1:][has_target]
        return nn.functional.cross_entropy(logits[:, :-1][has_target], targets, reduction="sum")


def save_checkpoint(path, contents, batches):
    """Save on rank 0. With the data states of all ranks, a resume replays nothing."""
    data_states = [None] * dist.get_world_size()
    dist.all_gather_object(data_states, batches.state_dict())
    if dist.get_rank() == 0:
        torch.save(contents | {"data": data_states}, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)


def train_model(directory):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if GLOBAL_BATCH_SIZE % world_size:
        raise ValueError(f"The number of processes must divide {GLOBAL_BATCH_SIZE}.")
    if rank == 0 and not (directory / "corpus").exists():
        write_corpus(directory / "corpus")
    dist.barrier()

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(LanguageModel())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    batches = iter(make_dataset(directory / "corpus", world_size, rank))
    checkpoint_path, first_step = directory / "checkpoint.pt", 1
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        batches.load_state_dict(checkpoint["data"])
        first_step = checkpoint["step"] + 1

    for step, batch in enumerate(batches, first_step):
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        loss = model(**tensors) / (len(batch["input_ids"]) * ROW_LENGTH)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(mean_loss := loss.detach() / world_size)
        if rank == 0:
            print(f"step {step}: loss {mean_loss:.5f}", flush=True)
        if step % CHECKPOINT_INTERVAL == 0:
            contents = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save_checkpoint(checkpoint_path, contents | {"step": step}, batches)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path, help="holds the corpus and the checkpoint")
    parser.add_argument("--init-method", default="env://", help="the URL of the rendezvous")
    arguments = parser.parse_args()
    dist.init_process_group(
        "gloo",
        arguments.init_method,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    train_model(arguments.directory)
    dist.destroy_process_group()
