"""The rewrite of one graph module, in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from .._compat.graphs import tree_leaves
from .._core.report import Entry, Report
from .._core.target import runs_kernels
from . import biases, cores, gates, nodes, rotary, rule, strides
from .chains import Chain, Declined
from .epilogues import epilogues
from .expansion import expand
from .layouts import Layouts
from .nodes import name_of, place
from .passes import Passes
from .prologues import prologues
from .simplify import simplify
from .values import emit, same_layout, value

NEEDS_GRADIENTS = "the graph needs gradients; run it under torch.no_grad() or torch.inference_mode() to use the kernels"


@dataclass(frozen=True)
class Settings:
    layers: bool
    skip: frozenset[str]
    only_gains: bool = False
    optimizes_layout: bool = False  # Inductor's setting, like the next
    freezes: bool = False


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


def rewrite_module(module: GraphModule, settings: Settings, leave: str | None = None) -> Report:
    """`leave` is a reason to change nothing, and only to report what there is."""
    report = Report()
    for inner in graphs_of(module):
        graph = inner.graph
        if reason := leave or _stale_shapes(graph):
            ops = cores.NORMS_AND_POOLS | cores.LAYERS if settings.layers else cores.NORMS_AND_POOLS
            found = [node for node in graph.nodes if name_of(node).removesuffix("_with_indices") in ops]
            report.left += [Entry(place(node), name_of(node), reason) for node in found]
            continue
        _Rewrite(graph, settings, report).run()
        graph.lint()
        inner.recompile()
    return report


def _stale_shapes(graph: Graph) -> str | None:
    """After `x.transpose_(0, 1)`, the fake value of `x` no longer says what earlier nodes saw."""
    for node in graph.nodes:
        if nodes.in_place(node) and name_of(node) != "detach" and not name_of(node).startswith("_"):
            packet: Any = getattr(torch.ops.aten, name_of(node) + "_", None)
            if packet and any(torch.Tag.inplace_view in getattr(packet, o).tags for o in packet.overloads()):
                return f"the graph changes a tensor's shape in place, with {name_of(node)}_"
    return None


class _Rewrite:
    def __init__(self, graph: Graph, settings: Settings, report: Report) -> None:
        self._graph, self._settings, self._report = graph, settings, report
        self._loose: set[Node] = set()  # whose strides may differ from those that the model gave them
        self._left: dict[Node, Entry] = {}

    def run(self) -> None:
        graph, settings = self._graph, self._settings
        simplify(graph)
        if settings.only_gains:
            self._loose |= expand(graph, (cores.NORMS_AND_POOLS | {"gated_rms_norm"}) - settings.skip)
        self._replace(rule.everything(self._choices(self._cores(self._is_settled))).values())
        with biases.apart(graph):
            found = self._cores(lambda node: not self._is_settled(node) and name_of(node) not in cores.LAYERS)
            choices = self._choices(found)
            if settings.only_gains:
                plan, reasons = rule.gains(choices, Passes(graph, found, Layouts(graph, settings.optimizes_layout)))
                for core, reason in reasons.items():
                    self._leave(core.root, core.op, reason)
            else:
                plan = rule.everything(choices)
            self._replace(plan.values())
        self._report.left += self._left.values()
        strides.restore(graph, self._loose)

    def _leave(self, node: Node, kind: str, reason: str) -> None:
        self._left[node] = Entry(place(node), kind, reason)

    def _is_settled(self, node: Node) -> bool:
        """Layers that were asked for, and our ops that could not be handed back, run on the kernels in any case."""
        if (op := nodes.own_op(node)) is not None:
            return self._settings.only_gains or op in cores.LAYERS
        return self._settings.layers and name_of(node) in cores.LAYERS

    def _cores(self, wanted: Callable[[Node], bool]) -> list[Chain]:
        found = []
        for node in self._graph.nodes:
            if node.users and wanted(node):
                try:
                    found.append(cores.find(node))
                except Declined as reason:
                    self._leave(node, cores.kind(node), str(reason))
        return [core for core in found if core is not None]

    def _choices(self, found: Iterable[Chain]) -> rule.Choices:
        choices = {}
        for core in found:
            try:
                choices[core] = self._chains(core)
            except Declined as reason:
                if nodes.own_op(core.root) is None:
                    self._leave(core.root, core.op, str(reason))
        by_root = {core.root: chains for core, chains in choices.items()}
        for joined in rotary.joined(chain for chains in choices.values() for chain in chains):
            with suppress(Declined):
                by_root[joined.root][:0] = self._sound(epilogues(joined))
        return choices

    def _chains(self, core: Chain) -> list[Chain]:
        if reason := self._objection(core.root, core.op):
            raise Declined(reason)
        if self._settings.only_gains and not runs_kernels(value(core.input).device):
            raise Declined("on the CPU, the ops run in plain PyTorch")
        starts = prologues(core, may_fold=lambda norm: self._objection(norm, "batch_norm") is None)
        usual = [chain for start in starts for chain in epilogues(start)]
        further = [start for chain in usual for start in (rotary.rotated(chain), *gates.gated(chain)) if start]
        return self._sound([*usual, *(chain for start in further for chain in epilogues(start))])

    def _sound(self, candidates: Iterable[Chain]) -> list[Chain]:
        """Those that keep the graph's meaning, the longest first.

        Of two with the same operands the longer is never worse, so only it is kept. So is the bare op, in case the
        steps around it go to other chains.
        """
        chains: dict[Any, Chain] = {}
        refusal = Declined("something may write to its operands halfway")
        ranked = sorted(candidates, key=lambda chain: -len(chain.members))
        for chain in ranked:
            operands = chain.operands - {chain.arguments.get(name) for name in ("weight", "bias")}
            key = chain.op, operands, chain.sum, chain.last is ranked[-1].last and chain.input is ranked[-1].input
            if key not in chains and chain.op not in self._settings.skip and chain.can_move():
                try:
                    chain.results()
                except Declined as declined:
                    refusal = declined
                else:
                    chains[key] = chain
        if not chains:
            raise refusal
        return list(chains.values())

    def _objection(self, node: Node, op: str) -> str | None:
        if op in self._settings.skip or name_of(node) in self._settings.skip:
            return "skip names it"
        if self._settings.only_gains and self._settings.freezes and op == "batch_norm" and _follows_convolution(node):
            return "freezing folds it into the convolution"
        return None

    def _replace(self, chains: Iterable[Chain]) -> None:
        made: dict[Any, Node] = {}  # also for each replaced node, since a later chain may have it as an operand
        members: set[Node] = set()
        for chain in sorted(chains, key=lambda chain: chain.last):
            self._report.swapped += [Entry(place(c.root), " + ".join(c.steps), _outcome(c)) for c in chain.calls]
            for old, result in zip((chain.last, chain.sum), chain.results(), strict=False):
                assert old is not None
                with self._graph.inserting_before(chain.last):
                    made[old] = new = emit(result, chain.last, made)
                if old in self._loose or not all(map(same_layout, *map(tree_leaves, (result.value, value(old))))):
                    self._loose.add(new)
                new.meta = old.meta  # which its users' values are views of, and `restore` goes by
                old.replace_all_uses_with(new)
            members |= chain.members
        for member in sorted(members, reverse=True):
            if not member.users:
                self._graph.erase_node(member)
                self._left.pop(member, None)


def _follows_convolution(norm: Node) -> bool:
    source = nodes.argument(norm, 0, "input")
    source = source.args[0] if biases.is_bias(source) else source
    return name_of(source) in nodes.CONVOLUTIONS and not nodes.argument(norm, 5, "training")


def _outcome(chain: Chain) -> str:
    notes = ["with the convolution's bias"] * any(map(biases.is_bias, chain.members))
    return ", ".join([chain.op, *notes, *["returning the sum"] * (chain.sum is not None)])
