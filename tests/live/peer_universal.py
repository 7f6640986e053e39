"""DeepSpeed's own converter, with its own flags."""

from deepspeed.checkpoint import ds_to_universal


def main():
    ds_to_universal.main(ds_to_universal.parse_arguments())
