"""The table of frameworks. The first that detects a folder reads it."""

from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.checkpoint.frameworks.deepspeed.framework import DeepSpeed
from shardmill_workers.checkpoint.frameworks.fsdp.framework import Fsdp
from shardmill_workers.checkpoint.frameworks.huggingface.framework import HuggingFace
from shardmill_workers.checkpoint.frameworks.interface import Framework
from shardmill_workers.checkpoint.frameworks.megatron.framework import Megatron

FRAMEWORKS: tuple[Framework, ...] = (DeepSpeed(), Megatron(), Fsdp(), HuggingFace())


def framework_of(folder: Folder) -> Framework | None:
    return next((framework for framework in FRAMEWORKS if framework.detect(folder)), None)


def writer_of(format: str) -> Framework:
    return next(framework for framework in FRAMEWORKS if format in framework.formats)
