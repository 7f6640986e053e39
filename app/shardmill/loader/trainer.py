"""Hugging Face's `Trainer`, fed by `TokenLoader`. Importing this imports transformers."""

import json
import math
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from shardmill.loader._batches import NO_LABEL, TensorBatch
from shardmill.loader._errors import SettingsError
from shardmill.loader._loader import TokenLoader
from shardmill.loader._sources import Data
from shardmill_workers.formats.small_files import parse_json_object

__all__ = ["STATE_FILE", "TokenTrainer", "Tokens"]

STATE_FILE = "shardmill_loader.json"

_SET_BY_THE_TRAINER = {"global_batch_size", "micro_batch_size", "rank", "world_size"}
_SET_BY_THE_TRAINER |= {"process_group", "epochs", "shift_labels", "checkpoint_dir"}
_PROBE_TOKENS = 8


class Tokens:
    """Stands for a dataset in a `TokenTrainer`. The options are those of `TokenLoader`."""

    def __init__(self, data: Data, seq_len: int, **options: Any) -> None:
        if taken := sorted(_SET_BY_THE_TRAINER & options.keys()):
            raise SettingsError(f"{taken[0]} follows from the Trainer's arguments", taken[0])
        self._data, self._seq_len, self._options = data, seq_len, options

    def open(self, global_batch_size: int, **settings: Any) -> TokenLoader:
        return TokenLoader(self._data, self._seq_len, global_batch_size, **settings | self._options)

    @cached_property
    def _windows(self) -> int:
        with self.open(1, rank=0, world_size=1) as loader:
            return loader.samples_per_epoch

    def __len__(self) -> int:
        return self._windows


class _Batches:
    """What the Trainer takes for a `DataLoader`. Accelerate never sees it, so never splits it."""

    def __init__(self, dataset: Tokens, loader: TokenLoader, length: int, model: Any) -> None:
        self.dataset, self.loader, self._length, self._model = dataset, loader, length, model

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for _ in range(self._length):
            yield _model_inputs(next(self.loader), self._model)


def _model_inputs(batch: TensorBatch, model: Any) -> dict[str, Any]:
    inputs: dict[str, Any] = dict(batch)
    if (edges := inputs.pop("cu_seqlens", None)) is not None:
        inputs["use_cache"] = False  # with a cache, transformers does not look for documents
        if "flash" in str(getattr(getattr(model, "config", None), "_attn_implementation", "")):
            longest = int(edges.diff().max())
            inputs |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
            inputs |= {"max_length_q": longest, "max_length_k": longest}
    return inputs


class TokenTrainer(Trainer):
    """A `Trainer` whose `train_dataset` and `eval_dataset` may be `Tokens`.

    Ranks, batch sizes, the seed and the workers come from its arguments. The loader's state is
    saved in each `checkpoint-N`, and `resume_from_checkpoint` restores it on any number of ranks.
    """

    _training: TokenLoader | None = None
    _resumed: str | None = None
    _evaluated: list[float] | None = None
    """While `Tokens` are evaluated: the sum of the rows' losses, and their number."""
    _keeps_documents_apart = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._resumed, max_steps = folder or None, self.args.max_steps
        try:
            return super().train(folder or resume_from_checkpoint, *args, **kwargs)
        finally:
            self.args.max_steps = max_steps
            if self._training:
                self._training.close()

    def get_train_dataloader(self) -> Any:
        tokens: Any = self.train_dataset
        if not isinstance(tokens, Tokens):
            return super().get_train_dataloader()
        if self._training:
            self._training.close()
        size = self.get_total_train_batch_size(self.args)
        self._training = self._open(tokens, self._train_batch_size, size)
        if self._resumed:
            self._restore(self._training, Path(self._resumed, STATE_FILE))
        step, samples = self._training.step, self._training.samples
        if self.args.max_steps <= 0 and samples != step * size:
            # The Trainer counts epochs in steps, as if the batch had always been of this size.
            left = max(self.args.num_train_epochs * len(tokens) - samples, 0)
            self.args.max_steps = step + math.ceil(left / size)
        batches = -(-len(tokens) // size) * self.args.gradient_accumulation_steps
        return _Batches(tokens, self._training, batches, self.model)

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, _Batches):
            return dataloader  # it is at its place already
        return super().get_resumed_dataloader(dataloader, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        known: Any = self.eval_dataset
        tokens = known[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if not isinstance(tokens := known if tokens is None else tokens, Tokens):
            return super().get_eval_dataloader(eval_dataset)
        if self.args.batch_eval_metrics:
            raise SettingsError("batch_eval_metrics does not work with Tokens; turn it off")
        rows = self.args.eval_batch_size
        loader = self._open(tokens, rows, rows * self._ranks, epochs=1, shuffle=False)
        return _Batches(tokens, loader, len(loader), self.model)

    @property
    def _ranks(self) -> int:
        return int(self.args.world_size // self.get_tp_size())

    def _open(self, tokens: Tokens, rows: int, size: int, **settings: Any) -> TokenLoader:
        if self.get_cp_size() * self.get_sp_size() > 1:
            raise SettingsError("TokenTrainer does not support context or sequence parallelism")
        args = self.args
        if dist.is_initialized() and dist.get_world_size() != args.world_size:
            raise SettingsError(
                f"the Trainer counts {args.world_size} of the {dist.get_world_size()} processes, "
                "so they would all read the same data. With DeepSpeed on CPU, make a "
                "PartialState(backend='gloo') first, and set use_configured_state"
            )
        return tokens.open(
            size,
            micro_batch_size=rows,
            rank=args.process_index // self.get_tp_size(),
            world_size=self._ranks,
            seed=args.seed if args.data_seed is None else args.data_seed,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            shift_labels=False,  # what every model, label smoother and metric expects
            **settings,
        )

    def _restore(self, loader: TokenLoader, file: Path) -> None:
        if file.exists():
            loader.load_state_dict(parse_json_object(file.read_bytes(), str(file)))
        elif not self.args.ignore_data_skip:
            raise SettingsError(
                f"{file} does not exist, so the place in the data is unknown; convert with "
                "--bundle, or set ignore_data_skip to start the data from its beginning"
            )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that a checkpoint which has trainer_state.json has this too.
        if self._training and self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / STATE_FILE, "w") as file:
                json.dump(self._training.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())
        super()._save_checkpoint(model, trial)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's mean over batches would count filler rows, and so vary with the ranks."""
        if not isinstance(dataloader, _Batches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._evaluated = sums = [0.0, 0.0]
        try:
            with dataloader.loader:
                output = super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[arg-type]
        finally:
            self._evaluated = None
        loss, rows = self.accelerator.reduce(torch.tensor(sums, device=self.args.device), "sum")
        if output.metrics is not None and rows:
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = float(loss / rows)
        return output

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if "position_ids" in inputs and "use_cache" in inputs and not self._keeps_documents_apart:
            self._require_documents_apart(model)
        if self._evaluated is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        rows = int((inputs["labels"][:, 0] != NO_LABEL).sum())
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        if rows:
            self._evaluated[0] += float(loss.mean()) * rows
            self._evaluated[1] += rows
        return (loss, outputs) if return_outputs else loss

    def _require_documents_apart(self, model: Any) -> None:
        """Some models take `position_ids` for positions alone, and nothing tells but a trial."""
        half = _PROBE_TOKENS
        tokens = torch.arange(2 * half).repeat(2, 1)
        tokens[1, :half] += half  # the rows differ only in their first document

        def influence(length: int) -> float:
            edges = torch.arange(0, tokens.numel() + 1, length, dtype=torch.int32)
            positions = torch.arange(2 * half).repeat(2, 1) % length
            batch = {"input_ids": tokens, "position_ids": positions, "cu_seqlens": edges}
            with torch.no_grad():
                logits = model(**self._prepare_inputs(_model_inputs(batch, self.model))).logits
            return float((logits[0, half:] - logits[1, half:]).float().abs().mean())

        was_training = model.training
        model.eval()
        apart, joined = influence(half), influence(2 * half)
        model.train(was_training)
        if apart > joined / 4:
            raise SettingsError(
                f"{type(self.model).__name__} lets a document attend to the one before it, "
                "whatever position_ids say; choose another attn_implementation, or leave out "
                "document_boundaries"
            )
        self._keeps_documents_apart = True
