"""`inspect` and `verify` take a checkpoint or a dataset. This tells which, and plans for it."""

from shardmill_workers import storage
from shardmill_workers.checkpoint.requests import CheckpointRequest, InspectRequest, VerifyRequest
from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.plan import Plan

_OF_CHECKPOINTS = ("tag", "model_key", "tp_patterns", "tensors", "converted")
_OF_DATASETS = ("show", "tokenizer")


async def _is_dataset(request: CheckpointRequest) -> bool:
    """Refuses the options of the other kind."""
    listing, found = await storage.list_folder(request.source), False
    if not listing.files and not listing.folders:
        from shardmill_workers.formats.indexed import is_dataset  # which loads numpy

        found = await is_dataset(request.source)
    for field in _OF_CHECKPOINTS if found else _OF_DATASETS:
        if getattr(request, field, None):
            kind = "is a dataset" if found else "is no dataset"
            raise UsageError(f"{request.source} {kind}, so {field} does not apply", field)
    return found


async def plan_inspection(request: InspectRequest) -> Plan:
    if await _is_dataset(request):
        from shardmill_workers.corpus import inspection

        return await inspection.plan_inspection(request.source, request.show, request.tokenizer)
    from shardmill_workers.checkpoint.jobs import inspect

    return await inspect.plan_inspection(request)


async def plan_verification(request: VerifyRequest) -> Plan:
    if await _is_dataset(request):
        from shardmill_workers.corpus import inspection

        return await inspection.plan_verification(request.source, request.tokenizer)
    from shardmill_workers.checkpoint.jobs import verify

    return await verify.plan_verification(request)
