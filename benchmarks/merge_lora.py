"""`--merge-lora` on SmolLM2-135M, beside peft's `merge_and_unload`.

python -m benchmarks.merge_lora
"""

import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from benchmarks.harness import (
    SHARDMILL,
    Contender,
    compare,
    data_folder,
    report,
    scratch_folder,
    spread,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16
PEER = (
    "import sys, peft; model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]); "
    "model.merge_and_unload().save_pretrained(sys.argv[2])"
)


def make_inputs(folder: Path) -> None:
    """The base, an adapter on every linear layer, and what peft makes of the two."""
    import peft
    from transformers import AutoModelForCausalLM

    base = str(folder / "base")
    snapshot_download(MODEL, local_dir=base, allow_patterns=["*.json", "model.safetensors"])
    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(str(folder / "adapter"))
    model.merge_and_unload().save_pretrained(folder / "merged")


def main() -> None:
    folder = data_folder("merge-lora")
    if not (merged := folder / "merged/model.safetensors").exists():
        make_inputs(folder)
    with scratch_folder() as scratch:
        adapter, out = folder / "adapter", scratch / "out"

        def check(_stdout: str) -> bool:
            found, expected = load_file(out / merged.name), load_file(merged)
            torch.testing.assert_close(found, expected, rtol=2**-7, atol=2**-10)
            return True

        ours = [*SHARDMILL, "convert", adapter, out, "--format", "hf", "--merge-lora"]
        contenders = [
            Contender("shardmill", [*ours, "--workers", 2], check, [out]),
            Contender("peft", [sys.executable, "-c", PEER, adapter, out], check, [out]),
        ]
        results = compare(contenders, source=folder / "base")
    report(f"SmolLM2-135M, rank {RANK} on every linear layer", results, "shardmill")
    print(f"{spread(results['peft'].ratios_to(results['shardmill']))} times as fast as peft.\n")


if __name__ == "__main__":
    main()
