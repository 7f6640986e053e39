"""Trains a tiny language model with DeepSpeed on CPU, fed by TokenLoader, or resumes it.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/train.py PREFIX RUN --steps 20

It resumes if RUN holds a checkpoint. For each step, rank 0 prints a line of JSON with the loss
and a hash of the global batch.
"""

import argparse
import hashlib
import json
import os
import signal
from itertools import islice
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from shardmill.loader import TokenLoader

SEQ_LEN, GLOBAL_BATCH, WIDTH = 32, 12, 32


class Model(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(SEQ_LEN)
        logits = self.head(self.layer(self.embedding(input_ids), mask))
        # The loader has shifted the labels already.
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def start_engine(options: argparse.Namespace) -> deepspeed.DeepSpeedEngine:
    # Use gloo alone, without compiling DeepSpeed's shared-memory collectives.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", options.rendezvous, rank=rank, world_size=world_size)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    torch.manual_seed(0)
    model = Model(options.vocab_size)
    config = {
        "train_batch_size": GLOBAL_BATCH,
        "train_micro_batch_size_per_gpu": options.micro_batch_size,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6},
        "checkpoint": {"load_universal": options.universal},
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def report(step: int, rows: torch.Tensor, loss: torch.Tensor) -> None:
    shares = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, rows)
    dist.all_reduce(loss)
    if dist.get_rank() == 0:
        batch = hashlib.sha256(torch.cat(shares).numpy().tobytes()).hexdigest()[:12]
        print(
            json.dumps({"step": step, "batch": batch, "loss": loss.item() / len(shares)}),
            flush=True,
        )


def train(options: argparse.Namespace) -> None:
    engine = start_engine(options)
    loader = TokenLoader(
        options.data,
        seq_len=SEQ_LEN,
        global_batch_size=GLOBAL_BATCH,
        micro_batch_size=options.micro_batch_size,
        seed=1,
        process_group=engine.data_parallel_group,
        num_workers=1,
    )
    if (options.run / "latest").exists():
        _, client_state = engine.load_checkpoint(str(options.run))
        loader.load_state_dict(client_state["loader"])
    with loader:
        while loader.step < options.steps:
            rows, losses = [], []
            for batch in islice(loader, engine.gradient_accumulation_steps()):
                loss = engine(batch["input_ids"], batch["labels"])
                engine.backward(loss)
                engine.step()
                rows.append(batch["input_ids"])
                losses.append(loss.detach())
            if loader.step % options.save_every == 0:
                engine.save_checkpoint(
                    str(options.run), client_state={"loader": loader.state_dict()}
                )
            report(loader.step, torch.cat(rows), torch.stack(losses).mean())
            if loader.step == options.hang_after:
                signal.pause()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the prefix of an indexed dataset")
    parser.add_argument("run", type=Path, help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=8)
    parser.add_argument("--vocab-size", type=int, default=50_257)
    parser.add_argument("--micro-batch-size", type=int, default=2)
    parser.add_argument("--universal", action="store_true", help="resume from latest_universal")
    parser.add_argument("--hang-after", type=int, help="stand still then, as a failing node would")
    parser.add_argument("--rendezvous", default="env://", help="torch's init_method")
    train(parser.parse_args())
