"""DTensor's sharding propagation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .dispatch import schema_of


def register_sharding(overload: Any, placements: Callable[..., Iterable[tuple[list[Any], list[Any]]]]) -> None:
    """DTensor's public decorator, with two faults mended.

    It leaves arguments such as `dims` out of the key of its cached decisions. And it gathers a dim that is shorter than
    the mesh, where torch's own norms leave each shard where it is.
    """
    from torch.distributed.tensor import DTensor, _dtensor_spec, _op_schema, experimental  # too slow to import up front
    from torch.distributed.tensor._ops.utils import generate_redistribute_costs

    experimental.register_sharding(overload)(lambda *fields: list(placements(*fields)))
    propagator = DTensor._op_dispatcher.sharding_propagator
    usual = propagator.op_strategy_funcs[overload]
    at = [argument.name for argument in schema_of(overload).arguments].index("input")

    def strategy(call: Any) -> Any:
        found: Any = usual(call)
        tensors = call.args_strategy
        fields = [a.strategies[0].output_spec if isinstance(a, _op_schema.OpStrategy) else a for a in call.args_schema]
        rules = {inputs[at]: (*results, *filter(None, inputs)) for results, inputs in placements(*fields)}
        if all(placement in rules for placement in fields[at].placements):
            columns = zip(*map(rules.get, fields[at].placements), strict=True)
            specs = [_dtensor_spec.DTensorSpec(fields[at].mesh, column) for column in columns]
            results, inputs = specs[: -len(tensors)], specs[-len(tensors) :]
            for spec, tensor in zip(inputs, tensors, strict=True):
                spec.tensor_meta = tensor.strategies[0].output_spec.tensor_meta
            costs = list(map(generate_redistribute_costs, tensors, inputs))
            found.strategies.append(_op_schema.OpSpec(tuple(results) if results[1:] else results[0], inputs, costs))
        return found

    propagator.register_op_strategy(overload, strategy, _op_schema.RuntimeSchemaInfo(static_argnum=1))
