"""Typer reads a command's flags off its signature; these put one together from several."""

import inspect
from collections.abc import Callable, Sequence

Command = Callable[..., None]


def keyword_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]


def with_parameters(
    parameters: Sequence[inspect.Parameter], description: str | None
) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        command.__doc__ = description
        command.__dict__["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
