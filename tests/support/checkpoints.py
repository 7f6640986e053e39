"""The real checkpoints in tests/data, and readers of outputs that use torch, never shardmill."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from shardmill_workers.checkpoint.requests import ConvertRequest, InspectRequest, VerifyRequest
from tests.support.jobs import run

DATA = Path(__file__).parents[1] / "data"
CASES = sorted(path.parent.name for path in DATA.glob("*/truth.safetensors"))
WEIGHT_STATES = ("fp32", "frozen", "buffer")


def source(case):
    return DATA / case / "checkpoint"


def copy_of(case, folder):
    """Return the tag folder of a copy that a test may damage."""
    shutil.copytree(source(case), folder / "run")
    return folder / "run" / "global_step3"


def convert(origin, destination, **options):
    """Most tests judge a universal output's values, whatever DeepSpeed's loader makes of them."""
    options.setdefault("allow_loader_faults", options.get("format", "universal") == "universal")
    return run(ConvertRequest(source=str(origin), destination=str(destination), **options))


def inspect(origin, **options):
    return run(InspectRequest(source=str(origin), **options))


def verify(origin, converted=None, **options):
    return run(VerifyRequest(source=str(origin), converted=converted and str(converted), **options))


def load(path):
    return torch.load(path, map_location="cpu", weights_only=False)


def rewrite(path, change, **options):
    tree = load(path)
    change(tree)
    torch.save(tree, path, **options)


def truth(folder):
    """By (name, state). `folder` may be the name of a case."""
    tensors = load_file(DATA / folder / "truth.safetensors")
    return {tuple(key.rsplit("/", 1)): tensor for key, tensor in tensors.items()}


def truth_metadata(folder):
    with safe_open(DATA / folder / "truth.safetensors", "pt") as file:
        return {key: json.loads(value) for key, value in file.metadata().items()}


def read_universal(folder):
    files = (path for path in Path(folder).glob("zero/*/*.pt") if path.stem != "step")
    return {(path.parent.name, path.stem): load(path)["param"] for path in files}


def read_weights(folder, stem="model"):
    folder = Path(folder)
    parts = [load_file(path) for path in sorted(folder.glob(f"{stem}*.safetensors"))]
    parts += [torch.load(path, weights_only=True) for path in sorted(folder.glob("*.bin"))]
    return {name: tensor for part in parts for name, tensor in part.items()}


def widened(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


def universal_truth(folder):
    return {
        (name, "fp32" if state == "frozen" else state): tensor
        for (name, state), tensor in truth(folder).items()
        if state != "buffer"
    }


def weight_truth(folder):
    return {n: widened(t) for (n, state), t in truth(folder).items() if state in WEIGHT_STATES}


def assert_same_bits(found, expected):
    assert sorted(found) == sorted(expected)
    for key, tensor in expected.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        bits = (t.contiguous().reshape(-1).view(torch.uint8) for t in (found[key], tensor))
        assert torch.equal(*bits), key


def assert_universal_is_true(folder, case):
    found, expected = read_universal(folder), universal_truth(case)
    assert_same_bits(*({k: widened(t) for k, t in side.items()} for side in (found, expected)))
