"""What transformers says of a model that it builds without weights. Importing this imports it."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto

from shardmill_workers.checkpoint.frameworks.huggingface.replay import Replay
from shardmill_workers.checkpoint.state import Parameter
from shardmill_workers.errors import ShardmillError, UnsupportedError
from shardmill_workers.formats.dtypes import FLOAT32, DType
from shardmill_workers.formats.torch_pickle import Shape

Named = dict[str, Parameter]

_MOST_LAYERS = 4096
_NAMES_CODE = re.compile(r"auto_map|custom_pipelines|quantization_config|.*_implementation\w*")
"""An attention's implementation may be the name of a kernel on the hub."""
_COUNTS_LAYERS = re.compile(r"(.*_)?(layers?|depths?|blocks)")


def _harmless(config: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in config.items():
        counts = value if isinstance(value, list) else [value]
        if _COUNTS_LAYERS.fullmatch(key) and any(
            type(n) is int and n > _MOST_LAYERS for n in counts
        ):
            raise UnsupportedError(f"the {key} of the model's config is over {_MOST_LAYERS:,}")
    return {
        key: _harmless(value) if isinstance(value, dict) else deepcopy(value)
        for key, value in config.items()
        if not _NAMES_CODE.fullmatch(key)
    }


@contextmanager
def _asking(what: str) -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    except ShardmillError:
        raise
    except Exception as error:  # a model's code may raise anything at a config
        raise UnsupportedError(
            f"transformers {transformers.__version__} cannot {what}: {str(error).strip():.300}; "
            "--format safetensors gives the tensors under their own names"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def classes_for(config: Mapping[str, Any]) -> list[str]:
    """The classes of transformers' own that a config may mean. None if it has its own code."""
    model_type = str(config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        return []
    if stated := config.get("architectures"):
        name = str(stated[0])
        names = [name.removeprefix("FSDP") if name not in dir(transformers) else name]
    else:
        tables = (t for key, t in vars(modeling_auto).items() if re.match(r"MODEL_.*NAMES", key))
        found = (table.get(model_type, ()) for table in tables)
        names = [name for own in found for name in ([own] if isinstance(own, str) else own)]
    return [name for name in dict.fromkeys(names) if name in dir(transformers)]


class MetaModel:
    def __init__(self, config: Mapping[str, Any], class_name: str, dtype: DType | None) -> None:
        self.class_name, self._dtype = class_name, getattr(torch, (dtype or FLOAT32).name)
        with _asking(f"build the config's {class_name}"), torch.device("meta"):
            kind = transformers.CONFIG_MAPPING[config["model_type"]]
            settings = kind.from_dict(kind._decode_special_floats(_harmless(config)))
            model = getattr(transformers, class_name)
            # A text model may be saved with the config of the whole.
            if not isinstance(settings, model.config_class or kind):
                settings = settings.get_text_config()
            self._model = model._from_config(
                settings, dtype=self._dtype, attn_implementation="eager"
            )
            self._tensors = self._model.state_dict(keep_vars=True)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Under the names that it has in memory, as all below."""
        return {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    @cached_property
    def buffers(self) -> set[str]:
        return {name for name, _ in self._model.named_buffers(remove_duplicate=False)}

    @cached_property
    def ties(self) -> list[list[str]]:
        """The names of each tensor, first the one that is saved."""
        names, tied = defaultdict(list), self._model.all_tied_weights_keys
        for name, tensor in self._tensors.items():
            names[id(tensor)].append(name)
        return [sorted(own, key=lambda name: name in tied) for own in names.values()]

    @cached_property
    def fp32_names(self) -> set[str]:
        """What it keeps in fp32 while the rest has the type that it was built in."""
        plan = list(self._model._get_dtype_plan(self._dtype))
        kept = loading.build_glob_alternation(plan)[0] if plan else None
        return {
            name
            for name, tensor in self._tensors.items()
            if tensor.dtype == torch.float32 or (kept and kept.search(name))
        }

    @cached_property
    def saved_names(self) -> set[str]:
        stored = {names[0]: self._tensors[names[0]].detach() for names in self.ties}
        with _asking(f"save a {self.class_name}"):
            return set(loading.revert_weight_conversion(self._model, self._to_save(stored)))

    def may_lack(self, name: str) -> bool:
        patterns = self._model._keys_to_ignore_on_load_missing or ()
        is_unsaved = name in (self._model._keys_to_ignore_on_save or ())
        return is_unsaved or any(re.search(pattern, name) for pattern in patterns)

    def ignores(self, name: str) -> bool:
        patterns = [*(self._model._keys_to_ignore_on_load_unexpected or ())]
        patterns += [r"(inv_freq|position_ids|_extra_state|\.masked_bias)$"]
        return name in self.buffers or any(re.search(pattern, name) for pattern in patterns)

    def _to_save(self, tensors: dict[str, Any]) -> dict[str, Any]:
        unsaved = self._model._keys_to_ignore_on_save or ()
        return {name: tensor for name, tensor in tensors.items() if name not in unsaved}

    def as_saved(self, live: Named) -> Named:
        """As `save_pretrained` converts them."""
        replay = Replay()
        metas = {name: replay.stand_in(p) for name, p in self._to_save(live).items()}
        with _asking(f"save a {self.class_name}"), replay:
            saved = loading.revert_weight_conversion(self._model, metas)
        return {name: replay.value_of(name, meta) for name, meta in saved.items()}

    def as_live(self, saved: Named) -> Named:
        """As `from_pretrained` converts them. What the model does not take keeps its name."""
        model, replay, known = self._model, Replay(), self._tensors
        steps = get_model_conversion_mapping(model)
        renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
        live: list[tuple[str, Parameter]] = []
        pending: dict[str, Any] = {}
        prefix = model.base_model_prefix
        for name in sorted(saved, key=loading.dot_natural_key):
            new, pattern = loading.rename_source_key(name, renamings, converters, prefix, known)
            if new not in known or pattern is None:
                live.append((new if new in known else name, saved[name]))
                continue
            if new not in pending:
                pending[new] = deepcopy(by_pattern[pattern])
            pending[new].add_tensor(new, name, pattern, replay.stand_in(saved[name]))
        for name, step in pending.items():
            with _asking(f"make {name} of the checkpoint's tensors"), replay:
                made = step.convert(name, model=model, config=model.config)
            for new, meta in made.items():
                live.append((new, replay.value_of(new, meta[0] if type(meta) is list else meta)))
        found: Named = {}
        for name, parameter in live:
            if found.setdefault(name, parameter) is not parameter:
                raise UnsupportedError(f"the checkpoint holds {name} under two names")
        return found
