"""Opens the second checkpoint of a `verify`, and pairs its values with the source's."""

from dataclasses import replace
from functools import partial

from shardmill_workers import storage
from shardmill_workers.checkpoint.architectures.prefixes import names_in
from shardmill_workers.checkpoint.containers.folder import RECORD_FILE, blame_file
from shardmill_workers.checkpoint.containers.model_files import CONFIG_FILE, read_model_files
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.checkpoint.jobs.comparison import Reading, values_of
from shardmill_workers.checkpoint.jobs.frameworks import framework_of
from shardmill_workers.checkpoint.jobs.producing import reproduce
from shardmill_workers.checkpoint.jobs.provenance import read_record, recorded_files
from shardmill_workers.checkpoint.jobs.sources import Opened, read_found
from shardmill_workers.checkpoint.jobs.tags import Found, locate, open_folder
from shardmill_workers.checkpoint.requests import ConvertRequest, VerifyRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.storage import locations
from shardmill_workers.transfer.computed import DIFFERENT, Compared
from shardmill_workers.transfer.content import Joined


async def find_converted(location: str, model_key: str | None) -> Found:
    """Exported weights may lie in a run's folder, and a bundle has weights beside its tag."""
    folder, record = await open_folder(location), await read_record(location)
    framework = framework_of(folder)
    if framework and (record is None or record["options"].get("format") in framework.formats):
        return Found(folder, framework)
    return await locate(folder, None, model_key)


async def _request_for(source: Source, other: Source, location: str) -> ConvertRequest | None:
    """The conversion that made it, as far as that is known."""
    request = partial(ConvertRequest, source=source.folder.title, destination=location)
    is_model = other.facts["layout"] == "folder" and CONFIG_FILE in other.folder.files
    if record := await read_record(location):
        with blame_file(locations.join(location, RECORD_FILE), "shardmill writes it"):
            options = record["options"]
            options |= {"allow_loader_faults": options["format"] == "universal"}
            made = request(**options)
        # It may have been made in several steps, of which an earlier one was given the config.
        has_config = made.model or made.merge_lora or source.state.naming == "megatron"
        if made.format != "hf" or not is_model or has_config:
            return made
        own = await read_model_files(source.model_folder)
        return made if own.config else replace(made, model=location)
    if other.state.is_adapter:
        return request(format="safetensors", trainable_only=True)
    is_translated = set(names_in(source.state)).isdisjoint(names_in(other.state))
    if is_model and is_translated and source.state.naming != "own":
        return request(format="safetensors", model=location, bundle=True)
    return None


async def _add_side_files(
    reading: Reading, files: OutputFiles, location: str, reader: Reader
) -> None:
    """Those that the same conversion would bring along now, and that its record lists."""
    recorded = await recorded_files(location)
    for output in (output for output in files.side_files if output.name in recorded):
        file = await storage.stat(locations.join(location, output.name))
        if file is None or file.size != output.size:
            reading.different[output.name] = "differs" if file else "is missing"
        else:
            pair = [Joined(output.contents()), reader.whole_file(file)]
            reading.contents.append(Compared(pair, (DIFFERENT, output.name)))


def _without_frozen(
    expected: TrainingState, found: TrainingState, warnings: list[str]
) -> TrainingState:
    """DeepSpeed's script can be told to leave them out, and records nothing of that."""
    frozen = set(expected.named("frozen"))
    if found.groups or not frozen or not frozen.isdisjoint(p.name for p in found.parameters):
        return expected
    warnings.append("the second checkpoint leaves out the frozen parameters")
    return replace(expected, parameters=[p for p in expected.parameters if p.name not in frozen])


async def pair(
    reading: Reading, opened: Opened, found: Found, request: VerifyRequest, wanted: Wanted
) -> None:
    source, reader, location = opened.source, opened.reader, str(request.converted)
    if RECORD_FILE in found.folder.files and not found.folder.chosen:
        location = found.folder.location  # to which a run folder's pointer may have led
    is_ours = await read_record(location) is not None
    if is_ours or not found.framework.has_keyed_models(found.folder):
        wanted = wanted._replace(model_key=None)
    other = (await read_found(found, wanted, reader)).source
    conversion = await _request_for(source, other, location)
    own_slices, other_slices = source.slices(), other.slices()
    is_cut_alike = own_slices and other_slices and own_slices[0] == other_slices[0]
    expected = source.state
    if conversion and (conversion.bundle or not is_cut_alike):
        files = await reproduce(source, conversion, reader)
        await _add_side_files(reading, files, location, reader)
        expected = files.holds or expected
    if own_slices and other_slices and is_cut_alike:  # which needs no patterns
        sides = [
            {"global_steps": side.state.step}
            | {name: v for label, s in states.items() for name, v in values_of(s, label).items()}
            for side, (_, states) in ((source, own_slices), (other, other_slices))
        ]
        reading.compare(*sides)
    elif reason := source.state.no_tensors or other.state.no_tensors:
        raise UnsupportedError(reason)
    else:
        expected = expected if is_ours else _without_frozen(expected, other.state, reading.warnings)
        reading.compare_states(expected, other.state)
        if is_ours and expected.has_optimizer and not other.state.has_optimizer:
            reading.different["the optimizer"] = "is missing"
    reading.check_copies(other.copies())
