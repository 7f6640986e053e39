"""Trains a tiny Llama with the Trainer under DeepSpeed, and saves after every step.

Before each step it waits for the file FOLDER/go-STEP. Its weights go to FOLDER/true-STEP.pt.
"""

import os
import sys
import time
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Paced(TrainerCallback):
    def __init__(self, folder):
        self.folder = folder

    def on_step_begin(self, args, state, control, **_):
        while not (self.folder / f"go-{state.global_step + 1}").exists():
            time.sleep(0.02)

    def on_save(self, args, state, control, model, **_):
        torch.save(model.state_dict(), self.folder / f"true-{state.global_step}.pt")


def main():
    folder, steps = Path(sys.argv[1]), int(sys.argv[2])
    # Use gloo alone, without compiling DeepSpeed's shared-memory collectives.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    arguments = TrainingArguments(
        folder / "run",
        max_steps=steps,
        save_steps=1,
        learning_rate=0.01,
        per_device_train_batch_size=1,
        use_cpu=True,
        report_to=[],
        deepspeed={"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}},
    )
    model = LlamaForCausalLM(LlamaConfig(vocab_size=37, num_hidden_layers=2, **sizes))
    samples = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * steps
    Trainer(model, arguments, train_dataset=samples, callbacks=[Paced(folder)]).train()


if __name__ == "__main__":
    main()
