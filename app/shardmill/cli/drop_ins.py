"""Commands that take the place of DeepSpeed's two scripts.

They parse with argparse, as the scripts do, so that shortened flags keep working too.
"""

from argparse import ArgumentParser
from collections.abc import Sequence

from shardmill.cli.embedded import run_embedded
from shardmill.cli.terminal import reporting_errors
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.pipeline.request import DRY_RUN

_NO_EFFECT = "Accepted, and not needed."


class DropInRequest(ConvertRequest):
    planner = "shardmill.cli.drop_in_plan:plan"
    planner_modules = ("shardmill.cli.drop_in_plan",)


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
    parser.add_argument(
        "--allow-loader-faults",
        "--allow_loader_faults",
        action="store_true",
        help="Write it even if DeepSpeed will resume wrongly.",
    )
    parser.add_argument("--dry-run", action="store_true", help=DRY_RUN)
    given = parser.parse_args(arguments)
    with reporting_errors():
        request = DropInRequest(
            source=given.input_folder,
            destination=given.output_folder,
            allow_loader_faults=given.allow_loader_faults,
            overwrite=True,
            dry_run=given.dry_run,
        )
        run_embedded(request, _show)


def zero_to_fp32(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description="Write the fp32 weights, as zero_to_fp32.py does.")
    parser.add_argument("checkpoint_dir", help="The folder with `latest` and the tag folders.")
    parser.add_argument("output_dir", help="The folder to write the weights in.")
    parser.add_argument("--max_shard_size", default="5GB", help="The largest file. Default: 5GB.")
    parser.add_argument("--safe_serialization", action="store_true", help="Write safetensors.")
    parser.add_argument("-t", "--tag", help="The tag to read instead of the latest.")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="Leave them out.")
    parser.add_argument("-d", "--debug", "--d", action="store_true", help=_NO_EFFECT)
    parser.add_argument("--dry-run", action="store_true", help=DRY_RUN)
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
            dry_run=given.dry_run,
        )
        run_embedded(request, _show)
