"""Pipeline runs keep their state dict in one file for each layer."""

from collections import defaultdict
from collections.abc import Sequence

from shardmill_workers.checkpoint.containers.folder import MissingFilesError
from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.module import StateDict
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.ranks import rank_count
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import TagFolder
from shardmill_workers.checkpoint.state import Parameter
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.sampling import rounds_to

LAYER_FILES = "layer_*-model_states.pt"
_TIED = "tied_modules."


def parallel_sizes(folder: TagFolder, model_states: Sequence[TorchFile]) -> tuple[int, int]:
    """Return the tensor-parallel and pipeline sizes."""
    ranks, first = len(model_states), model_states[0].tree
    if stated := first.get("checkpoint_parallel_dimensions"):
        pp = rank_count(stated["pp_degree"])
    elif folder.layer_files:
        pp = ranks // (1 + max(tp for tp, _ in folder.layer_files))
    else:
        # Tensor-parallel peers hold the same names, and pipeline stages do not.
        groups = (file.tree.get("param_shapes") or () for file in model_states)
        pp = len({frozenset(name for group in shapes for name in group) for shapes in groups})
    if not pp or ranks % pp:
        raise ValueError(f"its {ranks} model-parallel ranks do not form {pp} pipeline stages")
    return ranks // pp, pp


def require_layer_files(
    folder: TagFolder, tp: int, trained: Sequence[str], buffers: Sequence[str]
) -> None:
    """Nothing records a layer that is wholly frozen."""
    names = [*buffers, *trained]
    numbered = {int(first) for name in names if (first := name.partition(".")[0]).isdecimal()}
    layers = numbered | {layer for _, layer in folder.layer_files}
    ties = sorted({name.split(".")[1] for name in trained if name.startswith(_TIED)})
    if len(layers - numbered) < len(ties):
        raise MissingFilesError(folder.location, [f"{LAYER_FILES} (of the tied layer {ties[0]})"])
    has_ranks = any("-model_0" in file.location for file in folder.layer_files.values())
    missing = [
        f"layer_{layer:02d}{f'-model_{rank:02d}' if has_ranks else ''}-model_states.pt"
        for layer in sorted(layers)
        for rank in range(tp)
        if (rank, layer) not in folder.layer_files
    ]
    if missing:
        raise MissingFilesError(folder.location, missing)


async def _tied_prefix(file: TorchFile, tied: dict[str, dict[str, Parameter]]) -> str | None:
    """A tied layer's file bears its number, but its parameters the name of the tie."""
    for prefix, parameters in tied.items():
        saved: list[Tensor | None] = [file.tensor(file.tree.get(key)) for key in parameters]
        pairs = [(p.weight, t) for p, t in zip(parameters.values(), saved, strict=True) if t]
        # Another stage's copy may have drifted in all but the tied weight.
        if len(pairs) == len(parameters) and any(await rounds_to(pairs)):
            return prefix
    return None


async def read_layers(layers: dict[int, TorchFile], trained: Sequence[Parameter]) -> StateDict:
    """The state dict of all the stages of one tensor-parallel rank."""
    tied: defaultdict[str, dict[str, Parameter]] = defaultdict(dict)
    for parameter in trained:
        if parameter.name.startswith(_TIED):
            key, _, rest = parameter.name.removeprefix(_TIED).partition(".")
            tied[f"{_TIED}{key}."].setdefault(rest, parameter)
    numbered = {parameter.name.partition(".")[0] for parameter in trained}
    state_dict, seen = StateDict(), set()
    for layer, file in sorted(layers.items()):
        prefix = None if str(layer) in numbered else await _tied_prefix(file, tied)
        if prefix is None or prefix not in seen:
            state_dict.add(file, file.tree, prefix or f"{layer}.")
        seen.add(prefix)
    return state_dict
