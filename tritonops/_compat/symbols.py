"""torch's symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from sympy import Expr


def example_of(number: Any) -> Any:
    """The value that a symbol had when it was traced, or None. Reading it in any public way adds a guard."""
    return number.node.hint if isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)) else number


def expression_of(number: torch.SymInt | torch.SymBool) -> Expr:
    """As it was written, before any condition fixed one of its symbols."""
    return number.node._expr


def python_source(value: Any) -> str:
    """Of an expression in sizes, a condition on them, or nested sequences of those."""
    from torch.utils._sympy.printers import PythonPrinter

    if isinstance(value, (tuple, list)):
        return f"({''.join(f'{python_source(item)}, ' for item in value)})"
    return repr(value) if isinstance(value, (int, str)) else PythonPrinter().doprint(value)


def evaluator(symbols: Sequence[Expr], value: Any) -> Callable[..., Any]:
    """`value` as a function of integers, which is a thousand times as quick as substituting them."""
    return eval(f"lambda {', '.join(map(str, symbols))}: {python_source(value)}", {"math": math, "torch": torch})


class Symbols:
    """Symbolic sizes apart from any graph's, so that branching on them guards nothing and can be inspected."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv  # too slow to import up front

        self._environment = ShapeEnv(specialize_zero_one=False, duck_shape=False)

    def new(self, example: int, least: int, most: int | None) -> torch.SymInt:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic
        from torch.utils._sympy.numbers import int_oo

        environment = self._environment
        source = ConstantSource(f"size{len(environment.var_to_range)}")
        symbol = environment.create_symbol(example, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
        environment.constrain_symbol_range(symbol, least, int_oo if most is None else most)
        return environment.create_symintnode(symbol, hint=example)  # type: ignore[return-value]

    def fake_tensors(self) -> AbstractContextManager[Any]:
        """In this block tensors can have these sizes."""
        return torch._subclasses.FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)

    def conditions(self) -> list[Expr]:
        """That branches on these sizes have set, in order."""
        return [guard.expr for guard in self._environment.guards]
