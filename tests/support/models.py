"""Tiny transformers models, and their training state as DeepSpeed would save it."""

import torch
import transformers
from safetensors.torch import load_file

from tests.support.synthetic import write_zero

TOKENS = torch.arange(1, 9)[None]
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = SIZES | {"vocab_size": 37, "num_key_value_heads": 2, "pad_token_id": 0}


def build(class_name, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    return kind(kind.config_class(**settings))


def llama(**settings):
    return build("LlamaForCausalLM", **TEXT | settings)


def load(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def train(model):
    """One step on a loss that needs no inputs, and moves every trained value its own way."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.05, eps=1)
    sum((parameter * torch.randn_like(parameter)).sum() for parameter in trained).backward()
    optimizer.step()
    return optimizer


def save_run(model, folder, *, exclude_frozen=False):
    """Trains the model, and saves it as stage 2 on two ranks does."""
    optimizer, state = train(model), {}
    named = dict(model.named_parameters())
    frozen = {name: p.data for name, p in named.items() if not p.requires_grad}
    trained = [name for name in named if name not in frozen]
    for name in trained:
        state[name, "fp32"] = named[name].data.float()
        for moment in ("exp_avg", "exp_avg_sq"):
            state[name, moment] = optimizer.state[named[name]][moment].float()
    first = {id(parameter): name for name, parameter in named.items()}
    everyone = model.named_parameters(remove_duplicate=False)
    module = model.state_dict()
    write_zero(
        folder / "global_step7",
        state,
        [trained],
        2,
        module={n: t for n, t in module.items() if not (exclude_frozen and n in frozen)},
        buffer_names=[name for name, _ in model.named_buffers()],
        shared_params={name: first[id(p)] for name, p in everyone if name not in named},
        frozen_param_shapes=None if exclude_frozen else {n: t.shape for n, t in frozen.items()},
        frozen_param_fragments=None if exclude_frozen else frozen,
    )
    (folder / "latest").write_text("global_step7")
    return state


def tensors_in(folder, pattern="model*.safetensors"):
    return {name: t for file in sorted(folder.glob(pattern)) for name, t in load_file(file).items()}


def assert_same_logits(found, expected):
    with torch.no_grad():
        logits = [model.eval()(input_ids=TOKENS).logits for model in (found, expected)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-5)


class Holder(torch.nn.Module):
    """As a LightningModule, DDP or a trainer's wrapper holds models."""

    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)


class WithValueHead(Holder):
    """As in TRL, its state dict leaves out the wrapper's prefix."""

    def __init__(self, model):
        super().__init__(pretrained_model=model, v_head=torch.nn.Linear(37, 1))

    def forward(self, **inputs):
        output = self.pretrained_model(**inputs)
        output.loss = output.loss + self.v_head(output.logits).square().mean()
        return output

    def state_dict(self, *_, **__):
        return self.pretrained_model.state_dict() | self.v_head.state_dict(prefix="v_head.")
