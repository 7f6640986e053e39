"""Trains a tiny Llama with the Hugging Face Trainer and DeepSpeed on CPU, or resumes it.

    shardmill preprocess corpus.jsonl data/c --tokenizer NAME --append-eod --holdout valid=0.05
    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/train_with_trainer.py data/c run
    shardmill convert run/checkpoint-4 on-three --format zero --dp 3 --bundle
    torchrun --master-addr 127.0.0.1 --nproc-per-node 3 examples/train_with_trainer.py data/c run \\
        --resume on-three
"""

import argparse
import os

os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_USE_DEEPSPEED="true")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import deepspeed
import torch
from accelerate import PartialState
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from shardmill.loader.trainer import Tokens, TokenTrainer

SEQ_LEN, GLOBAL_BATCH, MICRO_BATCH = 32, 12, 2


def make_trainer(prefix: str, run: str, vocab_size: int, steps: int) -> TokenTrainer:
    # Use gloo alone, without compiling DeepSpeed's shared-memory collectives.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Without a GPU, Accelerate would choose no backend, and take each rank for the only one.
    PartialState(backend="gloo")
    arguments = TrainingArguments(
        run,
        deepspeed={
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6},
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "zero_allow_untested_optimizer": True,
        },
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=GLOBAL_BATCH // MICRO_BATCH // int(os.environ["WORLD_SIZE"]),
        max_steps=steps,
        save_steps=4,
        eval_strategy="steps",
        eval_steps=4,
        logging_steps=1,
        learning_rate=1e-2,
        optim="adamw_torch",
        accelerator_config={"use_configured_state": True},
        report_to=[],
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, num_hidden_layers=1, **sizes))
    return TokenTrainer(
        model,
        arguments,
        train_dataset=Tokens(f"{prefix}_text_document", SEQ_LEN, document_boundaries=True),
        eval_dataset=Tokens(f"{prefix}_valid_text_document", SEQ_LEN, document_boundaries=True),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefix", help="as given to shardmill preprocess")
    parser.add_argument("run", help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--vocab-size", type=int, default=50_257)
    parser.add_argument("--resume", metavar="FOLDER", help="a checkpoint-N, or its bundle")
    options = parser.parse_args()
    trainer = make_trainer(options.prefix, options.run, options.vocab_size, options.steps)
    trainer.train(resume_from_checkpoint=options.resume)
