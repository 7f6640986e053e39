"""Batches in transformers' models, and `TokenTrainer` in one process."""

import numpy as np
import pytest
import torch
from accelerate.data_loader import IterableDatasetShard
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments

from shardmill.loader import TokenLoader
from shardmill.loader.trainer import STATE_FILE, Tokens, TokenTrainer
from tests.support.datasets import random_sequences, write_dataset

pytestmark = pytest.mark.slow

LENGTH = 12
DOCUMENTS = random_sequences(30, longest=9, vocabulary=37)


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "d", DOCUMENTS)


def tiny(kind="llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = AutoConfig.for_model(kind, vocab_size=37, intermediate_size=16, **sizes, **settings)
    return AutoModelForCausalLM.from_config(config)


class Recording(TokenTrainer):
    def training_step(self, model, inputs, *rest):
        self.seen = [*getattr(self, "seen", []), *inputs["input_ids"].tolist()]
        return super().training_step(model, inputs, *rest)


def trainer_of(folder, tokens, model=None, **settings):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "optim": "adamw_torch"}
    arguments = TrainingArguments(str(folder), **quiet, **settings)
    return Recording(model or tiny(), arguments, train_dataset=tokens, eval_dataset=tokens)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_default_batch_gives_the_loss_of_the_next_token(data, kind):
    batch = next(TokenLoader(data, LENGTH, 2))
    output = tiny(kind).eval()(**batch)
    right = torch.nn.functional.cross_entropy(output.logits.transpose(1, 2), batch["labels"])
    torch.testing.assert_close(output.loss, right)


@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_resume_goes_on_with_the_same_samples_across_epochs(tmp_path, data, step):
    settings = {"num_train_epochs": 2, "save_steps": 1, "data_seed": 3}
    tokens = Tokens(data, LENGTH)
    whole = trainer_of(tmp_path / "a", tokens, per_device_train_batch_size=4, **settings)
    whole.train()
    loader = TokenLoader(data, LENGTH, 4, seed=3)
    steps = 2 * -(-loader.samples_per_epoch // 4)
    assert whole.seen == [row for _ in range(steps) for row in next(loader)["input_ids"].tolist()]
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    resumed = trainer_of(tmp_path / "b", tokens, **settings)
    resumed.train(str(tmp_path / f"a/checkpoint-{step}"))
    assert resumed.seen == whole.seen[4 * step :]


@pytest.mark.parametrize("rows", [1, 9])
def test_a_resume_at_another_batch_size_ends_with_the_last_epoch(tmp_path, data, rows):
    settings, tokens = {"num_train_epochs": 2, "save_steps": 3}, Tokens(data, LENGTH)
    trainer_of(tmp_path / "a", tokens, per_device_train_batch_size=4, **settings).train()
    resumed = trainer_of(tmp_path / "b", tokens, per_device_train_batch_size=rows, **settings)
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert 0 <= 3 * 4 + len(resumed.seen) - 2 * len(tokens) < rows


def test_a_checkpoint_without_the_state_is_refused(tmp_path, data):
    trainer_of(tmp_path / "run", Tokens(data, LENGTH), max_steps=1).train()
    (tmp_path / "run/checkpoint-1" / STATE_FILE).unlink()
    with pytest.raises(ValueError, match=f"{STATE_FILE} does not exist"):
        trainer_of(tmp_path / "run", Tokens(data, LENGTH), max_steps=2).train(True)


@pytest.mark.parametrize(("rows", "attention"), [(1, "sdpa"), (5, "eager"), (64, "sdpa")])
def test_the_validation_loss_is_that_of_each_document_alone(tmp_path, data, rows, attention):
    model = tiny(initializer_range=0.5, attn_implementation=attention).eval()
    stream, starts = np.concatenate(DOCUMENTS), np.cumsum(list(map(len, DOCUMENTS)))
    losses = []
    for low in range(0, len(stream) - LENGTH, LENGTH):
        row = torch.tensor(stream[low : low + LENGTH])
        parts = row.tensor_split([int(at - low) for at in starts if low < at < low + LENGTH])
        logits = torch.cat([model(part[None]).logits[0] for part in parts])
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], row[1:]).item())
    tokens = Tokens(data, LENGTH, document_boundaries=True)
    trainer = trainer_of(tmp_path, tokens, model, per_device_eval_batch_size=rows, use_cache=True)
    for _ in range(2):
        assert trainer.evaluate()["eval_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_model_that_lets_documents_see_each_other_is_refused(tmp_path, data):
    tokens = Tokens(data, LENGTH, document_boundaries=True)
    with pytest.raises(ValueError, match="attend to the one before"):
        trainer_of(tmp_path, tokens, tiny("bloom"), max_steps=1).train()


def test_accelerate_may_not_split_a_ranks_share_again(data):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from TokenLoader(data, LENGTH, 2, rank=0, world_size=2)

    with pytest.raises(ValueError, match="TokenTrainer"):
        next(iter(IterableDatasetShard(Rows(), num_processes=2)))
