"""`--if-needed`: the two cases in which there is nothing to convert."""

from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint import record
from shardmill_workers.checkpoint.opening import Source
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.storage import locations


def fitting_source(source: Source, request: ConvertRequest) -> dict[str, Any] | None:
    checkpoint, folder = source.checkpoint, source.folder
    if checkpoint.layout == "universal":
        fits = request.format == "universal" and not request.bare
    elif request.format != "zero" or request.stage not in (None, checkpoint.stage):
        fits = False
    elif checkpoint.layout == "stage3":  # every rank loads its own model states
        needed = checkpoint.dp * len(checkpoint.shards)
        present = sum(file.size > 0 for file in folder.stage3_model_files.values())
        fits = request.dp == checkpoint.dp and present == needed
    else:
        fits = request.dp == checkpoint.dp or checkpoint.layout == "stage0"
    if not fits:
        return None
    return {"folder": source.run_folder if request.bundle else folder.location, "converted": False}


async def earlier_output(request: ConvertRequest, origin: dict[str, Any]) -> dict[str, Any] | None:
    """One that was made from the same data with the same options, and has all its files."""
    saved = await record.read_record(request.destination)
    if saved is None or any(saved.get(key) != value for key, value in origin.items()):
        return None
    files = await storage.walk(request.destination)
    sizes = {locations.relative(f.location, request.destination): f.size for f in files}
    if any(sizes.get(name) != size for name, size in saved["files"].items()):
        return None
    return {"folder": request.destination, "converted": False, **saved["result"]}
