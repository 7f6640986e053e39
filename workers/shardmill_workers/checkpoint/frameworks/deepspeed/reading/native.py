"""Puts together the description of a checkpoint as DeepSpeed saves it."""

from collections.abc import Sequence
from typing import Any

from shardmill_workers.checkpoint.containers.folder import MissingFilesError, blame_file
from shardmill_workers.checkpoint.containers.torch_file import Reader, TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.description import (
    Checkpoint,
    Group,
    Layout,
    ModelSlice,
    Optimizer,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.ds_config import Config
from shardmill_workers.checkpoint.frameworks.deepspeed.reading import (
    consistency,
    experts,
    flat,
    module,
    pipeline,
    ranks,
    stage3,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.frozen import read_frozen
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.module import StateDict
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.stage0 import read_stage0
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.states import group_shapes
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import (
    TagFolder,
    model_file_name,
    optimizer_file_name,
)
from shardmill_workers.checkpoint.state import WEIGHT, Parameter
from shardmill_workers.errors import UnsupportedError, name_some

_QUANTIZED_KEY = "zero_quantized_nontrainable_weights"


async def describe_native(folder: TagFolder, reader: Reader, needs_optimizer: bool) -> Checkpoint:
    if "offloaded_tensors" in folder.folders:
        raise _nvme_error(folder)
    opened = await ranks.open_optimizer_files(folder, reader)
    first = next(iter(opened.values()), None)
    stage = ranks.saved_stage(first) if first else None
    is_stage3 = stage == 3 if first else not folder.model_files
    model_states = await ranks.open_model_states(folder, reader, stage3=is_stage3)
    metadata = model_states[0].tree
    config = Config(metadata.get("ds_config"))
    if config.offloads_to_nvme:
        raise _nvme_error(folder)
    tp, pp = pipeline.parallel_sizes(folder, model_states)
    deleted = [] if first else _deleted_shards(metadata)
    if deleted and (needs_optimizer or is_stage3 or not _holds_weights(folder, metadata)):
        raise MissingFilesError(folder.location, deleted)
    _refuse_unsupported(folder, model_states[0], tp, has_shards=bool(first))

    layout: Layout = "weights" if deleted else "stage0"
    grid: list[list[TorchFile]] = []
    dp = ranks.rank_count(metadata.get("dp_world_size", 1))
    if first:
        grid = ranks.by_rank(folder, opened, len(model_states))
        layout, dp = "stage3" if is_stage3 else flat.flat_layout(first), len(grid[0])
        consistency.require_one_save(first, model_states[0], dp, config)
    if deleted:
        stage = config.count("zero_optimization", "stage") or 1
    elif stage is None:
        stage = (
            int(bool(config.count("zero_optimization", "stage") or not config.is_known))
            if first
            else 0
        )
    checkpoint = Checkpoint(
        layout, stage, dp, tp, pp, config, [], model_states, [], [*model_states, *opened.values()]
    )
    # The releases that cannot leave frozen parameters out have no such key.
    checkpoint.excludes_frozen = stage > 1 and metadata.get("frozen_param_shapes", ()) is None
    checkpoint.absent += deleted
    if folder.sp > 1:  # later releases look for every file under mp_rank_00
        others = (rank for rank in range(dp) if rank % folder.sp)
        checkpoint.absent += [optimizer_file_name(rank, 0, folder.is_bf16) for rank in others]
    await _read_shards(checkpoint, folder, reader, grid)
    if layout == "stage3":
        everyone = ((mp, rank) for mp in range(len(model_states)) for rank in range(dp))
        present = {rank for rank, file in folder.stage3_model_files.items() if file.size}
        checkpoint.absent += [model_file_name(*rank) for rank in everyone if rank not in present]
    checkpoint.excludes_frozen |= _is_bare_adapter(checkpoint.shards[0], metadata)
    await consistency.check_model_step(checkpoint)
    consistency.warn_of_gaps(checkpoint)
    return checkpoint


def _deleted_shards(metadata: dict[str, Any]) -> list[str]:
    """Those of a ZeRO checkpoint that has none."""
    if metadata.get("param_shapes") is None:
        return []
    count = ranks.rank_count(metadata.get("dp_world_size", 1))
    is_bf16 = Config(metadata.get("ds_config")).flag("bf16", "enabled")
    return [optimizer_file_name(rank, 0, is_bf16) for rank in range(count)]


def _holds_weights(folder: TagFolder, metadata: dict[str, Any]) -> bool:
    """Only the optimizer's files say how experts and a pipeline's layers are named."""
    has_experts = folder.expert_files or experts.autoep_layers(metadata)
    return isinstance(metadata.get("module"), dict) and not has_experts


def _without_optimizer(file: TorchFile, state_dict: StateDict) -> Optimizer:
    names = [name for group in group_shapes(file) for name in group]
    weights = [Parameter(name, {WEIGHT: state_dict.tensors[name]}, group=0) for name in names]
    reason = f"no *_optim_states.pt is beside {file.location}"
    return Optimizer([Group(0, [weights])], [{"params": [0]}], {}, reason)


def _is_bare_adapter(shard: ModelSlice, metadata: dict[str, Any]) -> bool:
    """Stage 1 does not record that it left frozen parameters out, but LoRA always has some."""
    ties = metadata.get("shared_params") or ()  # which stay in the state dict
    if any(p.role == "frozen" and p.name not in ties for p in shard.untrained):
        return False
    names = [parameter.name for parameter in shard.optimizer.parameters()]
    return any(".lora_" in n for n in names) and not any(".base_layer.weight" in n for n in names)


def _nvme_error(folder: TagFolder) -> UnsupportedError:
    return UnsupportedError(
        f"{folder.location} was saved with NVMe offload, which is not supported: its optimizer "
        "state is in offloaded_tensors/; save it once with the offload set to cpu"
    )


def _refuse_unsupported(folder: TagFolder, file: TorchFile, tp: int, *, has_shards: bool) -> None:
    metadata = file.tree
    has_experts = bool(folder.expert_files or experts.autoep_layers(metadata))
    is_zero = metadata.get("param_shapes") is not None
    layers, frozen = experts.autoep_layers(metadata), metadata.get("frozen_param_shapes") or ()
    if has_experts and tp > 1:
        kind = "experts together with tensor parallelism"
    elif not folder.expert_files and any(
        experts.is_expert_name(n, layers) for n in frozen if layers
    ):
        kind = "frozen AutoEP experts under stage 3"
    elif not is_zero and (has_experts or has_shards or not isinstance(metadata["module"], dict)):
        kind = "stage 0 with experts or a pipeline, which records no parameter names"
    else:
        return
    raise UnsupportedError(f"{folder.location} uses {kind}; that is not supported")


async def _read_shards(
    checkpoint: Checkpoint, folder: TagFolder, reader: Reader, grid: list[list[TorchFile]]
) -> None:
    state_dicts = [module.read_module(file) for file in checkpoint.model_states]
    optimizers = []
    for mp, file in enumerate(checkpoint.model_states):
        with blame_file(grid[mp][0].location if grid else file.location):
            if checkpoint.layout == "stage0":
                optimizers.append(await read_stage0(file, state_dicts[mp]))
            elif checkpoint.layout == "weights":
                optimizers.append(_without_optimizer(file, state_dicts[mp]))
            elif checkpoint.layout == "stage3":
                optimizers.append(stage3.read_stage3(grid[mp], file))
            else:
                optimizers.append(flat.read_flat(grid[mp], file, checkpoint.config))
    consistency.require_one_step(checkpoint, optimizers, grid)
    layers = await _read_layers(checkpoint, folder, reader, optimizers)
    for mp, optimizer in enumerate(optimizers):
        file = checkpoint.model_states[mp]
        with blame_file(file.location):
            if layers:
                shard = _pipeline_shard(checkpoint, mp, optimizers, layers)
            else:
                shard = await _shard(checkpoint, folder, reader, mp, optimizer, state_dicts[mp])
        checkpoint.shards.append(shard)
    checkpoint.files += checkpoint.side_files
    if wrapped := [name for state_dict in state_dicts + layers for name in state_dict.wrapped]:
        checkpoint.no_untrained = (
            f"{folder.location} holds {name_some(wrapped)} in a wrapper, as quantized tensors "
            "are, which is not supported; --trainable-only exports the trained weights"
        )
    if others := [name for state_dict in state_dicts + layers for name in state_dict.others]:
        checkpoint.warnings.append(
            f"the model's state dict has entries that are not tensors ({name_some(others)}); "
            "only the model states keep them"
        )


async def _read_layers(
    checkpoint: Checkpoint, folder: TagFolder, reader: Reader, optimizers: Sequence[Optimizer]
) -> list[StateDict]:
    """For a pipeline: the state dict of each tensor-parallel rank."""
    if isinstance(checkpoint.metadata.get("module"), dict):
        return []
    if not folder.layer_files:
        checkpoint.absent.append(pipeline.LAYER_FILES)
        checkpoint.warnings.append(
            f"{folder.location} has no layer files, so any frozen weights and buffers are missing"
        )
        return []
    tp = checkpoint.tp
    trained = [[p for o in optimizers[rank::tp] for p in o.parameters()] for rank in range(tp)]
    buffers = [n for file in checkpoint.model_states for n in file.tree.get("buffer_names") or ()]
    pipeline.require_layer_files(folder, tp, [p.name for p in trained[0]], buffers)
    checkpoint.side_files += await reader.open_all(list(folder.layer_files.values()))
    files = dict(zip(folder.layer_files, checkpoint.side_files, strict=True))
    return [
        await pipeline.read_layers(
            {n: f for (r, n), f in files.items() if r == rank}, trained[rank]
        )
        for rank in range(tp)
    ]


def _pipeline_shard(
    checkpoint: Checkpoint, mp: int, optimizers: Sequence[Optimizer], layers: list[StateDict]
) -> ModelSlice:
    """The first stage gets all that is not trained, since layer files do not name their stage."""
    tp, state_dict = checkpoint.tp, layers[mp % checkpoint.tp]
    stages = [file.tree for file in checkpoint.model_states[mp % tp :: tp]]
    metadata = {
        "buffer_names": [name for tree in stages for name in tree.get("buffer_names") or ()]
    }
    trained = {p.name for optimizer in optimizers[mp % tp :: tp] for p in optimizer.parameters()}
    metadata["shared_params"] = checkpoint.metadata.get("shared_params")  # type: ignore[assignment]
    shard = module.assemble_shard(
        optimizers[mp], [], state_dict, metadata, trained=trained, holds_weights=True
    )
    return shard if mp < tp else ModelSlice(optimizers[mp], [], {}, shard.model_dtypes)


def _is_zeropp_code(frozen: Parameter, state_dict: StateDict, config: Config) -> bool:
    declared = state_dict.tensors.get(frozen.name)
    is_float = declared.dtype.is_float if declared else config.zero_flag(_QUANTIZED_KEY)
    return frozen.weight.dtype.name == "int8" and is_float


async def _shard(
    checkpoint: Checkpoint,
    folder: TagFolder,
    reader: Reader,
    mp: int,
    optimizer: Optimizer,
    state_dict: StateDict,
) -> ModelSlice:
    file, is_stage3 = checkpoint.model_states[mp], checkpoint.layout == "stage3"
    metadata = dict(file.tree)
    frozen: list[Parameter]
    if is_stage3:
        frozen, others = await read_frozen(folder, reader, file, mp, checkpoint.dp)
        checkpoint.files += others
        if codes := [p.name for p in frozen if _is_zeropp_code(p, state_dict, checkpoint.config)]:
            checkpoint.no_untrained = (
                f"{file.location} holds int8 codes without their scales in place of "
                f"{name_some(codes, 3)} (ZeRO++'s {_QUANTIZED_KEY}); --trainable-only exports the "
                "trained weights"
            )
    else:
        frozen = module.whole_frozen(file)
        experts.require_expert_files(folder, mp, metadata)
    if infos := [info for (rank, _, _), info in sorted(folder.expert_files.items()) if rank == mp]:
        expert_files = await reader.open_all(infos)
        checkpoint.side_files += expert_files
        experts.add_expert_files(state_dict, expert_files, metadata)
        # The model states list only rank 0's experts; the expert files have all of them.
        layers = experts.autoep_layers(metadata)
        frozen = [p for p in frozen if not experts.is_expert_name(p.name, layers)]
        buffers = set(map(experts.without_expert_number, metadata.get("buffer_names") or ()))
        metadata["buffer_names"] = [
            name for name in state_dict.tensors if experts.without_expert_number(name) in buffers
        ]
        metadata["frozen_param_shapes"] = None
    trained = {p.name for p in experts.join_experts(optimizer.groups, metadata, state_dict.tensors)}
    return module.assemble_shard(
        optimizer, frozen, state_dict, metadata, trained=trained, holds_weights=not is_stage3
    )
