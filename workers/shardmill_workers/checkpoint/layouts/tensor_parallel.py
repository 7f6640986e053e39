"""Joins the slices of one parameter by the rule that its name has."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardmill_workers.checkpoint.description import Parameter
from shardmill_workers.checkpoint.folder import name_some
from shardmill_workers.checkpoint.layouts import patterns as rules
from shardmill_workers.checkpoint.layouts import placement
from shardmill_workers.checkpoint.layouts.patterns import Patterns
from shardmill_workers.checkpoint.layouts.placement import Placement
from shardmill_workers.checkpoint.tensors import Tensor
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.inert import new_object
from shardmill_workers.formats.torch_pickle import Shape, as_count
from shardmill_workers.transfer.computed import Mean

REPLICAS_DIFFER, STAGES_DIFFER = "replicas", "stages"
_PATTERNS_SHOWN = 20
_PRECEDENCE = (
    *(rules.AFFINE, rules.UNSUPPORTED, rules.REPLICATED, rules.AVERAGED, rules.TWO_PARTS),
    *(rules.SUB_PARAMETERS, rules.ROW_PARALLEL, rules.COLUMN_PARALLEL),
)


class _Rule(NamedTuple):
    placement: Placement | None
    """None for a mean."""
    hints: dict[str, Any]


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
    joined = placement.fused(tuple(logical), dim, widths)
    if len(shapes[0]) != len(logical):
        # The rule sees the tensor in another shape than the model does.
        joined.shape = _model_shape(shapes, math.prod(logical[:dim]))
    hint = new_object(
        "deepspeed.checkpoint.universal_checkpoint",
        "SubparamShape",
        patterns=list(spec["patterns"]),
        shape=tuple(stated),
        partition_dim=dim,
    )
    return _Rule(joined, {"sub_param_shape": hint})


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
                return _Rule(placement.affine(found, shapes), {})
            case rules.UNSUPPORTED if len(shapes) > 1:
                raise ValueError("AutoTP recorded that it cannot describe them")
            case rules.REPLICATED:
                return _Rule(placement.replicated(shapes), {})
            case rules.AVERAGED:
                placement.replicated(shapes)
                return _Rule(None, {})
            case rules.TWO_PARTS:
                hints = {"cat_dim": 0, "param_n_sub_params": 2}
                return _Rule(placement.concatenated(shapes, 0, parts=2), hints)
            case rules.SUB_PARAMETERS:
                return _sub_parameters(found[0], found[1], shapes)
            case rules.ROW_PARALLEL | rules.COLUMN_PARALLEL:
                dim = int(key == rules.ROW_PARALLEL)
                return _Rule(placement.concatenated(shapes, dim), {"cat_dim": dim})
    return None


def _patterns_for(key: str, names: Sequence[str]) -> str:
    alike = dict.fromkeys(re.sub(r"\d+", r"\\d+", re.escape(name)) + "$" for name in names)
    return json.dumps({key: list(alike)[:_PATTERNS_SHOWN]})


def require_equal_replicas(notes: Mapping[str, Sequence[str]]) -> None:
    for kind, holders, action, key in (
        (REPLICAS_DIFFER, "tensor-parallel ranks", "average them", rules.AVERAGED),
        (STAGES_DIFFER, "pipeline stages", "keep the first", rules.FIRST_STAGE),
    ):
        if names := notes.get(kind):
            raise UnsupportedError(
                f"the {holders}' copies of {name_some(names)} should be equal, but differ; to "
                f"{action}, give --tp-patterns a file with {_patterns_for(key, names)}, or use "
                "--format zero, which keeps each rank's own"
            )


def guess_error(names: Sequence[str]) -> UnsupportedError:
    return UnsupportedError(
        f"no pattern says how the tensor-parallel slices of {name_some(names)} join, and they look "
        f"like replicas; give --tp-patterns a file with {_patterns_for(rules.REPLICATED, names)} "
        f"if they are, or with the key {rules.COLUMN_PARALLEL} if they join along dimension 0"
    )


def _join_states(slices: Sequence[Parameter], rule: _Rule) -> dict[str, Tensor]:
    first = slices[0]
    kinds = [{state: tensor.dtype for state, tensor in s.states.items()} for s in slices]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError("they differ in their types or states")
    states = {}
    for state, tensor in first.states.items():
        tensors = [piece.states[state] for piece in slices]
        if rule.placement is None:
            states[state] = tensor._replace(
                content=Mean([t.content for t in tensors], tensor.dtype)
            )
        else:
            states[state] = rule.placement.join(tensors, (REPLICAS_DIFFER, first.name))
    return states


def _without_vocabulary_padding(parameter: Parameter, patterns: Patterns) -> Parameter:
    if not patterns.find(rules.VOCABULARY, parameter.name):
        return parameter
    shape, size = parameter.shape, patterns.vocabulary_size
    if size and shape and not patterns.find(rules.AFFINE, parameter.name):
        shape = (min(size, shape[0]), *shape[1:])
    states = {state: tensor.stretch(0, shape) for state, tensor in parameter.states.items()}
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
            if is_assumed:
                rule = _Rule(placement.concatenated(shapes, 0), {"cat_dim": 0})
            rule = rule or _Rule(placement.replicated(shapes), {})
            joined = replace(first, states=_join_states(slices, rule), hints=rule.hints)
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise UnsupportedError(
            f"the tensor-parallel slices of {first.name} "
            f"({', '.join(str(list(shape)) for shape in shapes[:8])}) cannot be joined: {error}; "
            "give the right rule with --tp-patterns, or use --format zero, which joins nothing"
        ) from error
    return _without_vocabulary_padding(joined, patterns), is_assumed and len(slices) > 1
