"""The states that all the parameters of one partitioned vector share."""

from collections.abc import Sequence
from typing import Any

from shardmill_workers.checkpoint.state import Parameter
from shardmill_workers.checkpoint.tensor.pickled import as_number, pickled, scalar_tensor
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.dtypes import FLOAT32, DType
from shardmill_workers.formats.inert import Global, Instance, same
from shardmill_workers.transfer.content import Content


def saved_stage(stage: int) -> Instance:
    return Instance(Global("deepspeed.runtime.zero.config", "ZeroStageEnum"), (stage,))


def _numbers(parameter: Parameter) -> dict[str, Any]:
    return {state: as_number(value) for state, value in parameter.scalars.items()}


class SharedStates:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._first = first = parameters[0]
        for other in parameters:
            is_alike = other.scalars is first.scalars or same(_numbers(other), _numbers(first))
            if other.states.keys() != first.states.keys() or not is_alike:
                raise UnsupportedError(
                    f"{first.name} and {other.name} are in one group but differ in their optimizer "
                    "states or steps, which ZeRO keeps once for the group"
                )
        self.dtypes: dict[str, DType] = {}
        self.contents: dict[str, list[Content]] = {}
        for state in first.states:
            found = {parameter.states[state].dtype for parameter in parameters}
            dtype = self.dtypes[state] = found.pop() if len(found) == 1 else FLOAT32
            self.contents[state] = [p.states[state].cast(dtype, p.name).content for p in parameters]

    def scalars(self) -> dict[str, Any]:
        """New tensors each time: optimizers count steps in place, so groups must not share one."""
        return {
            state: pickled(tensor) if (tensor := scalar_tensor(value)) else value
            for state, value in self._first.scalars.items()
        }
