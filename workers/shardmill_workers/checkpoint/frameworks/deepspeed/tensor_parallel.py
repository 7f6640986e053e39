"""Joins the slices of one parameter by the rule that its name has."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shardmill_workers.checkpoint.frameworks.deepspeed import tp_patterns as rules
from shardmill_workers.checkpoint.frameworks.deepspeed.affine_maps import affine
from shardmill_workers.checkpoint.frameworks.deepspeed.tp_patterns import Patterns
from shardmill_workers.checkpoint.state import Parameter
from shardmill_workers.checkpoint.tensor import Tensor, concatenate, join_parts
from shardmill_workers.checkpoint.tensor.findings import explain_note
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.inert import new_object
from shardmill_workers.formats.torch_pickle import Shape, as_count
from shardmill_workers.transfer.computed import Mean

_KEEP_APART = "or use --format zero, which keeps each rank's own"
REPLICAS_DIFFER = (
    "the tensor-parallel ranks' copies of {names} should be equal, but differ; to average them, "
    f'give --tp-patterns a file with {{"{rules.AVERAGED}": {{patterns}}}}, {_KEEP_APART}'
)
STAGES_DIFFER = (
    "the pipeline stages' copies of {names} should be equal, but differ; to keep the first, "
    f'give --tp-patterns a file with {{"{rules.FIRST_STAGE}": {{patterns}}}}, {_KEEP_APART}'
)
_LOOK_REPLICATED = (
    "no pattern says how the tensor-parallel slices of {names} join, and they look like replicas; "
    f'give --tp-patterns a file with {{"{rules.REPLICATED}": {{patterns}}}} if they are, or with '
    f"the key {rules.COLUMN_PARALLEL} if they join along dimension 0"
)
_PRECEDENCE = (
    *(rules.AFFINE, rules.UNSUPPORTED, rules.REPLICATED, rules.AVERAGED, rules.TWO_PARTS),
    *(rules.SUB_PARAMETERS, rules.ROW_PARALLEL, rules.COLUMN_PARALLEL),
)


_Join = Callable[[Sequence[Tensor]], Tensor]


class _Rule(NamedTuple):
    join: _Join
    hints: dict[str, Any]


def _replicated(name: str) -> _Rule:
    return _Rule(lambda slices: slices[0].equal_to(slices[1:], (REPLICAS_DIFFER, name)), {})


def _mean(slices: Sequence[Tensor]) -> Tensor:
    if len({tensor.shape for tensor in slices}) > 1:
        raise ValueError("they differ in shape")
    return slices[0].holding(Mean([tensor.content for tensor in slices], slices[0].dtype))


def _along(dim: int) -> _Rule:
    return _Rule(lambda slices: concatenate(slices, dim), {"cat_dim": dim})


def _sub_parameters(
    spec: Mapping[str, Any], widths: Sequence[Sequence[int]] | None, shapes: Sequence[Shape]
) -> _Rule:
    """A fused tensor, such as q, k and v, of which every rank holds a share of each part."""
    stated = [tuple(size) if isinstance(size, list | tuple) else size for size in spec["shape"]]
    dim, numel = as_count(spec["partition_dim"]), sum(map(math.prod, shapes))
    sizes = stated[dim]
    if widths is not None:
        sizes = tuple(map(sum, widths))
    elif not isinstance(sizes, tuple):  # older writers give the number of equal parts
        sizes = (sum(shape[dim] for shape in shapes) // sizes,) * min(sizes, numel)
    widths = widths or [[size // len(shapes)] * len(shapes) for size in sizes]
    stated[dim] = sizes
    logical = [sum(size) if isinstance(size, tuple) else size for size in stated]
    if -1 in logical:
        logical[logical.index(-1)] = numel // -math.prod(logical)
    across = math.prod(logical) // max(logical[dim], 1)
    if [across * sum(own) for own in zip(*widths, strict=True)] != list(map(math.prod, shapes)):
        raise ValueError(f"they are not the shares of parts of {list(sizes)}")
    shape = tuple(logical)
    if len(shapes[0]) != len(logical):
        # The rule sees the tensor in another shape than the model does.
        shape = _model_shape(shapes, math.prod(logical[:dim]))

    def join(slices: Sequence[Tensor]) -> Tensor:
        seen = [tensor.reshape(*logical[:dim], -1, *logical[dim + 1 :]) for tensor in slices]
        return join_parts(seen, dim, widths).reshape(*shape)

    hint = new_object(
        "deepspeed.checkpoint.universal_checkpoint",
        "SubparamShape",
        patterns=list(spec["patterns"]),
        shape=tuple(stated),
        partition_dim=dim,
    )
    return _Rule(join, {"sub_param_shape": hint})


def _model_shape(shapes: Sequence[Shape], rows: int) -> Shape:
    """The model's dimension that holds the cut one is the first that `rows` does not use up."""
    first = shapes[0]
    dim = next((d for d in range(len(first)) if math.prod(first[: d + 1]) > rows), len(first) - 1)
    return (*first[:dim], sum(shape[dim] for shape in shapes), *first[dim + 1 :])


def _find_rule(name: str, shapes: Sequence[Shape], patterns: Patterns) -> _Rule | None:
    for key in sorted(_PRECEDENCE, key=lambda key: key not in patterns.given_keys):
        if not (found := patterns.find(key, name)):
            continue
        match key:
            case rules.AFFINE:
                return _Rule(affine(found, shapes, (REPLICAS_DIFFER, name)), {})
            case rules.UNSUPPORTED if len(shapes) > 1:
                raise ValueError("AutoTP recorded that it cannot describe them")
            case rules.REPLICATED:
                return _replicated(name)
            case rules.AVERAGED:
                return _Rule(_mean, {})
            case rules.TWO_PARTS:
                hints = {"cat_dim": 0, "param_n_sub_params": 2}
                halves = [[shape[0] // 2 for shape in shapes]] * 2
                return _Rule(partial(join_parts, axis=0, widths=halves), hints)
            case rules.SUB_PARAMETERS:
                return _sub_parameters(found[0], found[1], shapes)
            case rules.ROW_PARALLEL | rules.COLUMN_PARALLEL:
                return _along(int(key == rules.ROW_PARALLEL))
    return None


def guess_error(names: Sequence[str]) -> UnsupportedError:
    return UnsupportedError(explain_note(_LOOK_REPLICATED, names))


def _join_states(slices: Sequence[Parameter], rule: _Rule) -> dict[str, Tensor]:
    first = slices[0]
    kinds = [{state: tensor.dtype for state, tensor in s.states.items()} for s in slices]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError("they differ in their types or states")
    return {state: rule.join([piece.states[state] for piece in slices]) for state in first.states}


def _without_vocabulary_padding(parameter: Parameter, patterns: Patterns) -> Parameter:
    if not patterns.find(rules.VOCABULARY, parameter.name):
        return parameter
    shape, size = parameter.shape, patterns.vocabulary_size
    if size and shape and not patterns.find(rules.AFFINE, parameter.name):
        shape = (min(size, shape[0]), *shape[1:])
    states = {state: tensor.flat_slice(0, shape) for state, tensor in parameter.states.items()}
    return replace(parameter, states=states, hints={**parameter.hints, "vocab_tensor": True})


def join_slices(slices: Sequence[Parameter], patterns: Patterns) -> tuple[Parameter, bool]:
    """Also tell whether no rule named it, so that it was taken for column-parallel."""
    first, shapes = slices[0], [piece.shape for piece in slices]
    try:
        rule = _find_rule(first.name, shapes, patterns)
        is_assumed = rule is None and first.role != "buffer" and bool(first.shape)
        if len(slices) == 1:
            joined = replace(first, hints=first.hints or (rule.hints if rule else {"cat_dim": 0}))
        else:
            rule = rule or (_along(0) if is_assumed else _replicated(first.name))
            joined = replace(first, states=_join_states(slices, rule), hints=rule.hints)
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise UnsupportedError(
            f"the tensor-parallel slices of {first.name} "
            f"({', '.join(str(list(shape)) for shape in shapes[:8])}) cannot be joined: {error}; "
            "give the right rule with --tp-patterns, or use --format zero, which joins nothing"
        ) from error
    return _without_vocabulary_padding(joined, patterns), is_assumed and len(slices) > 1
