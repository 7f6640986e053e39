"""Finds out what kind of output a folder is, and pairs its values with the source's."""

from dataclasses import dataclass
from typing import Any

from shardmill_workers.checkpoint.checks import exports
from shardmill_workers.checkpoint.checks.values import Reading, merged_values, shard_values
from shardmill_workers.checkpoint.description import Checkpoint
from shardmill_workers.checkpoint.files import Reader
from shardmill_workers.checkpoint.folder import TagFolder
from shardmill_workers.checkpoint.layouts import describe
from shardmill_workers.checkpoint.locating import locate
from shardmill_workers.checkpoint.merging import merge
from shardmill_workers.checkpoint.record import read_record
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.targets import dcp, weights
from shardmill_workers.errors import ShardmillError

_WEIGHT_FILES = [
    stem + extension
    for own, extension in weights.FILE_NAMES.values()
    for stem in (own, weights.ADAPTER_STEM)
]


def _holds_weights(folder: TagFolder) -> bool:
    return any(folder.file(name) or folder.file(f"{name}.index.json") for name in _WEIGHT_FILES)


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
