"""Finds out what kind of output a folder is, and pairs its values with the source's."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.checks import exports
from shardmill_workers.checkpoint.checks.values import (
    DIFFERENT,
    Reading,
    merged_values,
    shard_values,
)
from shardmill_workers.checkpoint.convert import produce
from shardmill_workers.checkpoint.description import Checkpoint
from shardmill_workers.checkpoint.files import Reader
from shardmill_workers.checkpoint.folder import TagFolder
from shardmill_workers.checkpoint.layouts import describe
from shardmill_workers.checkpoint.locating import locate
from shardmill_workers.checkpoint.merging import merge
from shardmill_workers.checkpoint.opening import Source
from shardmill_workers.checkpoint.record import read_record
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.targets import dcp, weights
from shardmill_workers.errors import ShardmillError
from shardmill_workers.storage import locations
from shardmill_workers.transfer.computed import Compared
from shardmill_workers.transfer.content import Joined

_WEIGHT_FILES = [
    stem + extension
    for own, extension in weights.FILE_NAMES.values()
    for stem in (own, weights.ADAPTER_STEM)
]


def _holds_weights(folder: TagFolder) -> bool:
    return any(folder.file(name) or folder.file(f"{name}.index.json") for name in _WEIGHT_FILES)


async def is_conversion(source: TagFolder, converted: str) -> bool:
    """Whether the source is the very checkpoint that `converted` leads to."""
    folder = await TagFolder.read(converted)
    if _holds_weights(folder) and not folder.is_checkpoint and not folder.file("latest"):
        return False
    with suppress(ShardmillError):
        other = (await locate(folder, None)).folder
        is_bundle = (await read_record(converted) or {}).get("options", {}).get("bundle")
        is_same = locations.resolve(other.location) == locations.resolve(source.location)
        return is_same and (bool(is_bundle) or other is folder or not _holds_weights(folder))
    return False


@dataclass
class Comparison:
    source: Checkpoint
    patterns: dict[str, Any] | None
    reader: Reader
    reading: Reading

    async def add(self, location: str) -> None:
        folder = await TagFolder.read(location)
        options = (await read_record(location) or {}).get("options", {})
        prefix = options.get("strip_prefix")
        request = ConvertRequest(
            source="",
            destination="",
            format="safetensors",
            trainable_only=bool(options.get("trainable_only")),
            strip_prefix=prefix if isinstance(prefix, str) else None,
        )
        is_bundle = options.get("format") in ("universal", "zero")
        if metadata := folder.file(dcp.METADATA_FILE):
            items = dcp.dcp_items(await merge(self.source, self.patterns), request.strip_prefix)
            expected = {".".join(map(str, path)): value for path, value in items}
            self.reading.compare(expected, await exports.read_dcp(folder, metadata, self.reader))
        elif _holds_weights(folder) and not is_bundle and not folder.is_checkpoint:
            await self._add_weights(folder, request, is_ours=bool(options))
        else:
            found = (await locate(folder, None)).folder
            await self._add_checkpoint(await describe(found, self.reader, every_file=True))

    async def add_side_files(self, source: Source, location: str) -> None:
        """Those that the same conversion would bring along now, and that its record lists."""
        if (saved := await read_record(location)) is None:
            return
        if not saved["options"].get("bundle") and not saved["result"].get("adapter"):
            return
        options = saved["options"] | {
            "allow_loader_faults": saved["options"]["format"] == "universal"
        }
        request = ConvertRequest(source="", destination="", **options)
        for output in (await produce(source, request, self.patterns)).side_files:
            if output.name not in saved["files"]:
                continue
            file = await storage.stat(locations.join(location, output.name))
            if file is None or file.size != output.size:
                self.reading.different[output.name] = "differs" if file else "is missing"
            else:
                pair = [Joined(output.contents()), self.reader.whole_file(file)]
                self.reading.contents.append(Compared(pair, (DIFFERENT, output.name)))

    async def _add_weights(
        self, folder: TagFolder, request: ConvertRequest, *, is_ours: bool
    ) -> None:
        model = await merge(self.source, self.patterns)
        for name in _WEIGHT_FILES:
            if (found := await exports.read_weights(folder, name, self.reader)) is None:
                continue
            export = (
                weights.select_adapter(model, request)
                if name.startswith(weights.ADAPTER_STEM)
                else weights.select_weights(model, request)
            )
            if export is None:
                raise ShardmillError(f"{folder.location} has an adapter, but the source has none")
            tied = {alias: export.tensors[stored] for alias, stored in export.aliases.items()}
            # Any one name of a tied tensor will do.
            optional = {*tied, *(export.aliases[alias] for alias in tied if alias in found)}
            frozen = export.tensors.keys() & model.named("frozen")
            if frozen and not is_ours and frozen.isdisjoint(found):
                optional |= frozen
                self.reading.warnings.append(f"{folder.location} leaves out the frozen parameters")
            self.reading.compare(export.tensors | tied, found, optional=optional, may_round=True)

    async def _add_checkpoint(self, other: Checkpoint) -> None:
        pair = (self.source, other)
        if len({(c.tp, c.pp, c.layout == "universal") for c in pair}) == 1:
            expected, found = map(shard_values, pair)
        else:
            expected, found = [merged_values(c, await merge(c, self.patterns)) for c in pair]
        self.reading.compare(expected, found)
        self.reading.check_model_copies(other)
