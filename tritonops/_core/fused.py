"""The keywords that ops share, each stated once, and the activations. Signatures, schemas, checks and roles follow."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Sequence
from operator import add, mul
from typing import Annotated, Any, NamedTuple, TypedDict, get_type_hints

import torch
from torch import Tensor

Activation = str | Sequence[str | float] | None

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish", "clamp")
_PARAMETERS = {"leaky_relu": ("slope",), "clamp": ("low", "high")}


def parse_activation(activation: Activation, argument: str = "activation") -> tuple[str | None, tuple[float, ...]]:
    """The name and all its parameters."""
    if activation is None:
        return None, ()
    name, *given = (activation,) if isinstance(activation, str) or not activation else activation
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ValueError(f"{argument} must be one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    if name == "leaky_relu" and not given:
        given = [0.01]
    wanted = _PARAMETERS.get(name, ())
    if len(given) != len(wanted) or not all(isinstance(value, (int, float, numbers.Real)) for value in given):
        form = f"({name!r}, {', '.join(wanted)}), with numbers" if wanted else repr(name)
        raise ValueError(f"{argument} {name} is written {form}, got {activation!r}")
    parameters = tuple(float(value) for value in given)
    if name == "clamp" and not parameters[0] <= parameters[1]:
        raise ValueError(f"{argument} clamp needs low <= high, got {activation!r}")
    return name, parameters


class Keyword(NamedTuple):
    """What there is to say of a keyword beside its name and its type."""

    default: Any = None  # but False for a bool, and 0 for a float
    turn: int = 0  # orders the steps: those below 0 come before the norm or the pool, and those above after it
    step: Callable[[Any, Any], Any] | None = None  # of a tensor that broadcasts to the input: how it is applied
    batch: int = 0  # schemas list keywords by this, and then as declared. They only grow, so a new one gets the highest


class Out(TypedDict, total=False):
    out: Tensor | None


class Steps(TypedDict, total=False):
    out_dtype: torch.dtype | None
    pre_add: Annotated[Tensor | None, Keyword(turn=-3, step=add)]
    return_sum: bool
    post_mul: Annotated[Tensor | None, Keyword(turn=2, step=mul)]
    post_add: Annotated[Tensor | None, Keyword(turn=3, step=add)]
    activation: Annotated[Activation, Keyword(turn=4)]
    pre_bias: Annotated[Tensor | None, Keyword(turn=-7, step=add)]
    pre_mul: Annotated[Tensor | None, Keyword(turn=-4, step=mul)]
    post_mul_offset: float
    sum_out: Tensor | None
    post_scale: Annotated[float | None, Keyword(turn=1, batch=1)]
    pre_add_bias: Annotated[Tensor | None, Keyword(turn=-2, step=add, batch=1)]


class Fused(Out, Steps):
    pass


class Gated(TypedDict, total=False):
    gate: Annotated[Tensor | None, Keyword(batch=3)]
    gate_activation: Annotated[Activation, Keyword("silu", batch=3)]
    gate_first: Annotated[bool, Keyword(batch=3)]


class PoolSteps(TypedDict, total=False):
    """Those of the max and average pools. Where a norm has the same, `Steps` says the rest."""

    activation: Activation
    out: Tensor | None
    pre_mul: Tensor | None
    pre_add: Tensor | None
    pre_activation: Annotated[Activation, Keyword(turn=-1)]
    pre_bias: Tensor | None
    pre_mean: Annotated[Tensor | None, Keyword(turn=-6)]
    pre_var: Annotated[Tensor | None, Keyword(turn=-5)]
    pre_eps: float


def _stated(keywords: type) -> dict[str, Keyword]:
    hints = get_type_hints(keywords, include_extras=True)
    return {name: getattr(hint, "__metadata__", [Keyword()])[0] for name, hint in hints.items()}


def parameters_of(keywords: type) -> list[inspect.Parameter]:
    """In the order of a schema, each annotated with its type as that is written."""
    parameters = []
    for name, keyword in sorted(_stated(keywords).items(), key=lambda item: item[1].batch):
        written = keywords.__annotations__[name].__forward_arg__.removeprefix("Annotated[").partition(", Keyword(")[0]
        default = keyword.default or {"bool": False, "float": 0.0}.get(written)
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=written))
    return parameters


_IN_TURN = dict(sorted((_stated(PoolSteps) | _stated(Steps)).items(), key=lambda item: item[1].turn))
BEFORE = tuple(name for name, keyword in _IN_TURN.items() if keyword.turn < 0)
AFTER = tuple(name for name, keyword in _IN_TURN.items() if keyword.turn > 0)
# Of those, the tensors that broadcast to the input.
PROLOGUE = {name: step for name in BEFORE if (step := _IN_TURN[name].step)}
EPILOGUE = {name: step for name in AFTER if (step := _IN_TURN[name].step)}
OPERANDS = (*PROLOGUE, *EPILOGUE)
PRE_STATISTICS = ("pre_mean", "pre_var")  # of a batch norm in front of a pool
