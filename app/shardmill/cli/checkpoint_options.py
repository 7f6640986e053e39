"""The arguments that `convert`, `inspect` and `verify` share."""

from typing import Annotated

import typer

Source = Annotated[
    str,
    typer.Argument(
        metavar="SRC",
        help="A checkpoint, or a run's folder above it: a path, s3://, az://, gs:// or hf://.",
    ),
]
Tag = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The tag to read instead of the latest, or newest-complete."),
]
SourceOrDataset = Annotated[
    str, typer.Argument(metavar="SRC", help="A checkpoint, a run's folder, or a dataset's prefix.")
]
Tokenizer = Annotated[
    str | None, typer.Option(metavar="NAME", help="The tokenizer of a dataset that has no record.")
]
ModelKey = Annotated[
    str | None, typer.Option(metavar="KEY", help="Which model to read, if SRC has several.")
]
TensorParallelPatterns = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="JSON that says how tensor-parallel slices join, if SRC does not."
    ),
]
