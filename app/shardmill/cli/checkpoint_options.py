"""The arguments that `convert`, `inspect` and `verify` share."""

from typing import Annotated

import typer

Source = Annotated[
    str,
    typer.Argument(
        metavar="SRC",
        help="A run folder (with `latest`) or a tag folder: a path, s3://, az:// or gs://.",
    ),
]
Tag = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The tag to read instead of the latest, or newest-complete."),
]
TensorParallelPatterns = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="JSON that says how tensor-parallel slices join, if SRC does not."
    ),
]
