"""The rewrite of one graph module, in place."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map

from .._core.report import Entry, Report
from .._integration.operator import OPERATORS
from . import nodes, patterns, strides
from .nodes import name_of, value
from .patterns import Chain, Declined
from .simplify import simplify

NEEDS_GRADIENTS = "the graph needs gradients; run it under torch.no_grad() or torch.inference_mode() to use the kernels"


def graphs_of(module: GraphModule) -> list[GraphModule]:
    """With the bodies of its higher-order ops, such as `torch.cond` or an exported autocast block."""
    return [inner for inner in module.modules() if isinstance(inner, GraphModule)]


def needs_gradients(module: GraphModule) -> bool:
    for node in (node for inner in graphs_of(module) for node in inner.graph.nodes):
        if "dual_level" in str(node.target):  # forward-mode derivatives
            return True
        results = [] if node.op in ("placeholder", "get_attr") else tree_leaves(value(node))
        if any(
            isinstance(result, Tensor) and result.requires_grad and result.grad_fn is not None for result in results
        ):
            return True
    return False


def rewrite_module(
    module: GraphModule, *, layers: bool, convolutions_go_channels_last: bool = False, leave: str | None = None
) -> Report:
    """`leave` is a reason to change nothing, and only to report what there is."""
    report = Report()
    ops = patterns.NORMS_AND_POOLS | patterns.LAYERS if layers else patterns.NORMS_AND_POOLS
    for inner in graphs_of(module):
        graph = inner.graph
        if reason := leave or _stale_shapes(graph):
            found = [node for node in graph.nodes if name_of(node).removesuffix("_with_indices") in ops]
            report.left += [Entry(_place(node), name_of(node), reason) for node in found]
            continue
        simplify(graph)
        loose = _fuse_all(graph, ops, report)
        if convolutions_go_channels_last:
            strides.follow_convolutions(graph, loose)
        strides.restore(graph, loose)
        graph.lint()
        inner.recompile()
    return report


def _stale_shapes(graph: Graph) -> str | None:
    """After `x.transpose_(0, 1)`, the fake value of `x` no longer says what earlier nodes saw."""
    for node in graph.nodes:
        if name_of(node) and name_of(node) != "detach" and nodes.in_place(node):
            packet: Any = getattr(torch.ops.aten, name_of(node) + "_", None)
            if packet and any(torch.Tag.inplace_view in getattr(packet, o).tags for o in packet.overloads()):
                return f"the graph changes a tensor's shape in place, with {name_of(node)}_"
    return None


def _place(node: Node) -> str:
    """The path of the innermost module that made this call."""
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {"": ("", None)}).values()))
    return path.removeprefix("L['self']").removeprefix(".") or node.name


def _fuse_all(graph: Graph, ops: frozenset[str], report: Report) -> set[Node]:
    """Returns the new nodes whose strides differ from those they replace."""
    loose: set[Node] = set()
    for node in list(graph.nodes):
        if node._erased or not node.users:
            continue
        place = _place(node)
        try:
            core = patterns.find(node, ops)
            if core is None:
                continue
            chain = _fuse(graph, core, loose)
        except Declined as reason:
            report.left.append(
                Entry(place, nodes.own_op(node) or name_of(node).replace("rsqrt", "rms_norm"), str(reason))
            )
        else:
            outcome = chain.op + ", returning the sum" * bool(chain.arguments.get("return_sum"))
            report.swapped.append(Entry(place, " + ".join(chain.steps), outcome))
    return loose


def _fuse(graph: Graph, core: Chain, loose: set[Node]) -> Chain:
    if reason := nodes.unfit(core.arguments["input"]):
        raise Declined(reason)
    refusal = Declined("something may write to its operands halfway")
    for chain in patterns.variations(core):
        try:
            overload, fields, results = _try_out(chain)
        except Declined as declined:
            refusal = declined
        else:
            _replace(graph, chain, overload, fields, results, loose)
            return chain
    raise refusal


def _constant(item: Any) -> Any:
    """Ops take tensors and sizes from the graph, and everything else as constants."""
    known = value(item)
    if isinstance(known, Tensor):
        if reason := nodes.unfit(item):
            raise Declined(reason)
        return item
    if isinstance(known, torch.SymInt):
        return item if isinstance(item, Node) else int(known)
    if isinstance(known, (torch.SymFloat, torch.SymBool)):
        return float(known) if isinstance(known, torch.SymFloat) else bool(known)
    if isinstance(item, Node) and not isinstance(known, (int, float)):
        raise Declined("an argument is computed in the graph")
    return known


def _originals(chain: Chain) -> list[Any]:
    """The values that the op's results stand for."""
    return tree_leaves([value(chain.last), *[value(chain.sum)] * bool(chain.arguments.get("return_sum"))])


def _try_out(chain: Chain) -> tuple[Any, list[Any], list[Tensor]]:
    """Runs the op on fake tensors, which applies all of its own validation."""
    originals = _originals(chain)
    try:
        arguments = {name: tree_map(_constant, item) for name, item in chain.arguments.items()}
        overload, fields = OPERATORS[chain.op].custom_op.overload(arguments | {"out_dtype": originals[0].dtype})
        with originals[0].fake_mode, torch.no_grad():
            results = tree_leaves(overload(*map_arg(fields, value)))
    except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise Declined(str(error).partition("\n")[0]) from None
    for result, original in zip(results, originals, strict=True):
        if result.dtype != original.dtype:
            raise Declined(f"torch gives {original.dtype} here, and the kernels {result.dtype}")
    return overload, fields, results


def _replace(
    graph: Graph, chain: Chain, overload: Any, fields: list[Any], results: list[Tensor], loose: set[Node]
) -> None:
    last, originals = chain.last, _originals(chain)
    with graph.inserting_before(last):
        call = strides.add_call(graph, overload, fields, last, tuple(originals) if results[1:] else originals[0])
        if chain.arguments.get("return_sum"):
            for index, old in enumerate((last, chain.sum)):
                assert old is not None
                old.replace_all_uses_with(strides.add_call(graph, operator.getitem, [call, index], old, value(old)))
        else:
            last.replace_all_uses_with(call)
    for member in reversed(chain.members):
        graph.erase_node(member)
    pairs = zip(results, originals, strict=True)
    if not all(strides.lies_in(new, strides.dim_order(old)) for new, old in pairs):
        loose.add(call)
