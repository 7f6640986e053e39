"""Commands that take the place of DeepSpeed's two scripts.

They parse with argparse, as the scripts do, so that shortened flags keep working too.
"""

from argparse import ArgumentParser
from collections.abc import Sequence

from shardmill.cli.embedded import run_embedded
from shardmill.cli.terminal import reporting_errors
from shardmill_workers.checkpoint.requests import DropInRequest

_NO_EFFECT = "Accepted, and not needed."


def _show(result: dict[str, object]) -> None:
    print(f"Converted {result['source']} to {result['destination']}")


def ds_to_universal(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description="Write a universal checkpoint, as ds_to_universal.py does.")
    parser.add_argument("--input_folder", required=True, help="The tag folder to read.")
    parser.add_argument("--output_folder", required=True, help="The folder to write zero/ in.")
    for flag in ("--num_extract_workers", "--num_merge_workers"):
        parser.add_argument(flag, type=int, metavar="N", help=_NO_EFFECT)
    for flag in ("--keep_temp_folder", "--no_strict", "--inject_missing_state"):
        parser.add_argument(flag, action="store_true", help=_NO_EFFECT)
    given = parser.parse_args(arguments)
    with reporting_errors():
        source, destination = given.input_folder, given.output_folder
        run_embedded(DropInRequest(source=source, destination=destination, overwrite=True), _show)


def zero_to_fp32(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description="Write the fp32 weights, as zero_to_fp32.py does.")
    parser.add_argument("checkpoint_dir", help="The folder with `latest` and the tag folders.")
    parser.add_argument("output_dir", help="The folder to write the weights in.")
    parser.add_argument("--max_shard_size", default="5GB", help="The largest file. Default: 5GB.")
    parser.add_argument("--safe_serialization", action="store_true", help="Write safetensors.")
    parser.add_argument("-t", "--tag", help="The tag to read instead of the latest.")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="Leave them out.")
    parser.add_argument("-d", "--debug", action="store_true", help=_NO_EFFECT)
    given = parser.parse_args(arguments)
    with reporting_errors():
        request = DropInRequest(
            source=given.checkpoint_dir,
            destination=given.output_dir,
            tag=given.tag,
            format="safetensors" if given.safe_serialization else "torch",
            dtype="fp32",
            max_shard_size=given.max_shard_size,
            trainable_only=given.exclude_frozen_parameters,
            overwrite=True,
        )
        run_embedded(request, _show)
