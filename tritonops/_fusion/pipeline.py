"""The rewrite of one graph module, in place: simplify, match, choose, replace, and restore the strides."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from torch.fx import Graph, GraphModule, Node

from .._core.report import Entry, Report
from .cost import choice
from .cost.layouts import Layouts, converts_convolutions, relaid_weights
from .cost.steps import Steps
from .graph import calls
from .graph.biases import biases_apart, is_bias
from .graph.calls import name_of, place
from .graph.derived import emit
from .graph.effects import effects_of
from .graph.expansion import expand
from .graph.hoisting import hoist_joins
from .graph.interleaving import stack_interleaved_writes
from .graph.layouts import depends_on_layout
from .graph.memo import memoized
from .graph.memory import Memory
from .graph.metadata import Operand, example_bytes, results, value
from .graph.simplify import assertions_apart, simplify
from .graph.strides import Strides
from .match import search
from .match.match import Match
from .settings import Settings
from .upsampling import transpose_before_upsampling


def graphs_of(module: GraphModule) -> list[GraphModule]:
    """With the bodies of its higher-order ops, such as `torch.cond` or an exported autocast block."""
    return [inner for inner in module.modules() if isinstance(inner, GraphModule)]


def needs_gradients(module: GraphModule) -> bool:
    nodes = [node for inner in graphs_of(module) for node in inner.graph.nodes if node.op.startswith("call_")]
    if any("dual_level" in str(target) for target in {node.target for node in nodes}):  # forward-mode derivatives
        return True
    return any(result.requires_grad and result.grad_fn is not None for node in nodes for result in results(node))


@memoized()
def rewrite_module(module: GraphModule, settings: Settings, user_inputs: Collection[str] | None = None) -> Report:
    """`user_inputs` names those of an exported program, which may come in any layout. Dynamo guards its own."""
    report, modules = Report(), graphs_of(module)
    is_exported = user_inputs is not None
    if is_exported and len(modules) > 1 and any(_has_layout_dependence(inner.graph) for inner in modules):
        return leave_module(module, settings, "values depend on a layout, across the program's nested graphs")
    for inner in modules:
        graph = inner.graph
        if reshaping := next((node for node in graph.nodes if effects_of(node).reshapes), None):
            # The recorded value of a tensor is its last, and no longer says what earlier nodes saw.
            reason = f"the graph changes a tensor's shape in place, with {name_of(reshaping)}_"
            report.left += _unchanged(graph, settings, reason)
            continue
        inputs = [node for node in graph.nodes if inner is module and node.name in (user_inputs or ())]
        with assertions_apart(graph):
            simplify(graph)
            strides = Strides(graph, inputs if is_exported else None)
            report.extend(_Rewrite(graph, settings, strides, is_exported, is_nested=inner is not module).run())
            strides.restore()
        inner.recompile()
    return report


def leave_module(module: GraphModule, settings: Settings, reason: str) -> Report:
    """Changes nothing, and only reports what there is."""
    return Report(left=[entry for inner in graphs_of(module) for entry in _unchanged(inner.graph, settings, reason)])


def _unchanged(graph: Graph, settings: Settings, reason: str) -> list[Entry]:
    ops = (*calls.NORMS, *calls.POOLS, *(calls.LAYERS if settings.layers else ()))
    return [Entry(place(node), name_of(node), reason) for node in graph.nodes if name_of(node) in ops]


def _has_layout_dependence(graph: Graph) -> bool:
    memory = Memory(graph)
    return any(depends_on_layout(node, memory) for node in graph.nodes)


class _Rewrite:
    def __init__(self, graph: Graph, settings: Settings, strides: Strides, is_exported: bool, is_nested: bool) -> None:
        self._graph, self._settings, self._strides, self._is_exported = graph, settings, strides, is_exported
        # Export records an autocast block inside the program, but not whether there will be one around it.
        self._follows_autocast = is_exported and not is_nested
        self._swapped: list[Entry] = []
        self._left: dict[Node, tuple[str, str]] = {}

    def run(self) -> Report:
        if self._settings.only_gains:
            expand(self._graph, self._strides, self._settings.skip, only_aten=self._is_exported)
        stack_interleaved_writes(self._graph, self._strides)
        hoist_joins(self._graph)
        self._fuse(self._is_settled, only_gains=False)
        with biases_apart(self._graph, self._strides, self._settings.is_gpu):
            self._fuse(self._is_open, self._settings.only_gains)
        if self._settings.only_gains:
            self._left |= self._relaid()
            if converts_convolutions(self._graph, self._settings.inductor):
                transpose_before_upsampling(self._graph, self._strides, self._settings.is_gpu)
        return Report(self._swapped, [Entry(place(node), *why) for node, why in self._left.items()])

    def _relaid(self) -> dict[Node, tuple[str, str]]:
        """No rewrite can spare this cost, since it may neither keep a copy of a weight nor change one."""
        found = relaid_weights(self._graph, self._settings.inductor)
        found = {node: weight for node, weight in found.items() if self._settings.is_gpu(value(node).device)}
        megabytes = sum(map(example_bytes, set(found.values()))) / 1e6
        reason = (
            f"Inductor copies their {megabytes:,.1f} MB of weights to channels-last at every call; "
            "model.to(memory_format=torch.channels_last) does it once"
        )
        return {node: (name_of(node), reason) for node in found}

    def _is_settled(self, node: Node) -> bool:
        """Layers that were asked for, and our ops that could not be handed back, run on the kernels in any case."""
        if (op := calls.own_op(node)) is not None:
            return self._settings.only_gains or op in calls.LAYERS
        return self._settings.layers and name_of(node) in calls.LAYERS

    def _is_open(self, node: Node) -> bool:
        return not self._is_settled(node) and name_of(node) not in calls.LAYERS

    def _fuse(self, wanted: Callable[[Node], bool], only_gains: bool) -> None:
        found = search.anchors(self._graph, wanted)
        plan: choice.Plan = {}
        if found.bare:
            memory = Memory(self._graph)
            pinned, joins = self._strides.pinned, self._strides.varying_joins
            search.Search(memory, pinned, joins, self._settings.skip).grow(found, self._objection)
            if only_gains and found.matches:
                layouts = Layouts(memory, converts_convolutions(self._graph, self._settings.inductor))
                plan, reasons = choice.gains(found.matches, Steps(memory, found.bare, layouts))
                found.left |= {anchor: (found.bare[anchor].op, reason) for anchor, reason in reasons.items()}
            else:
                plan = choice.everything(found.matches)
        self._left |= found.left
        self._replace(plan.values())

    def _objection(self, bare: Match) -> str | None:
        """Why no match may have this op in it."""
        settings = self._settings
        if bare.op in settings.skip:
            return "skip names it"
        if not settings.only_gains:
            return None
        if not settings.is_gpu(value(bare.input).device):
            return "on the CPU, the ops run in plain PyTorch"
        if settings.inductor.get("freezing") and _can_be_frozen(bare):
            return "freezing folds it into the convolution"
        return None

    def _replace(self, matches: Iterable[Match]) -> None:
        made: dict[Operand, Node] = {}  # also for each replaced node, since a later match may have it as an operand
        members: set[Node] = set()
        # All are built first, since the graph changes under them.
        built = [(match, match.results(self._follows_autocast)) for match in sorted(matches, key=lambda m: m.last)]
        for match, replacements in built:
            self._swapped += [Entry(place(m.anchor), " + ".join(m.steps), _outcome(m)) for m in match.launches]
            for old, replacement in zip(match.replaced, replacements, strict=True):
                with self._graph.inserting_before(match.last):
                    made[old] = emit(replacement, match.last, made)
                self._strides.replace(old, made[old])
            members |= match.members
        for member in sorted(members, reverse=True):
            if not member.users:
                self._graph.erase_node(member)
                self._left.pop(member, None)


def _can_be_frozen(norm: Match) -> bool:
    """Whether it is a batch norm behind a convolution, and the weights of both are constants of the graph.

    Dynamo makes them so only under Inductor's global setting. With `options={"freezing": True}` they stay inputs.
    """
    if norm.op != "batch_norm" or norm.arguments["training"]:
        return False
    source = norm.input.args[0] if is_bias(norm.input) else norm.input
    weights = (calls.argument(source, 1, "weight"), norm.arguments["running_var"])
    return name_of(source) in calls.CONVOLUTIONS and all(weight.op == "get_attr" for weight in weights)


def _outcome(match: Match) -> str:
    notes = ["with the convolution's bias"] * any(map(is_bias, match.members))
    return ", ".join([match.op, *notes, *["returning the sum"] * bool(match.arguments.get("return_sum"))])
