"""The rewrite of one graph module, in place: read, match, decide, build, and restore the layouts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from torch.fx import Graph, GraphModule, Node, map_arg

from .._core.report import Entry, Report
from .._integration.definition import Definition
from .._integration.operator import OPERATORS
from .._runtime.planning import Arguments
from . import reporting
from .decide import choice, products
from .decide.layouts import Layouts, converts_convolutions
from .decide.neighbours import Neighbours
from .decide.race import Referee
from .graph import calls
from .graph.biases import biases_apart, is_bias
from .graph.calls import name_of
from .graph.derived import emit
from .graph.effects import effects_of
from .graph.expansion import can_expand, expand
from .graph.joins import hoist_joins, stack_interleaved_writes
from .graph.layouts import depends_on_layout
from .graph.memo import memoized
from .graph.memory import Memory
from .graph.metadata import Operand, results, value
from .graph.simplify import assertions_apart, simplify
from .graph.strides import Strides
from .match import search
from .match.match import Match
from .settings import UPSAMPLING, Settings
from .upsampling import transpose_before_upsampling


def graphs_of(module: GraphModule) -> list[GraphModule]:
    """With the bodies of its higher-order ops, such as `torch.cond` or an exported autocast block."""
    return [inner for inner in module.modules() if isinstance(inner, GraphModule)]


def nodes_of(module: GraphModule) -> list[Node]:
    return [node for inner in graphs_of(module) for node in inner.graph.nodes if node.op.startswith("call_")]


def own_calls(module: GraphModule) -> Iterator[tuple[Definition, Arguments]]:
    """Of our ops, with their fake tensors."""
    for node in nodes_of(module):
        if (op := calls.own_op(node)) is not None and not node.kwargs:
            fields = map_arg(node.args, value)
            yield OPERATORS[op].definition, OPERATORS[op].custom_op.arguments(node.target, fields)


def needs_gradients(module: GraphModule) -> bool:
    nodes = nodes_of(module)
    if any("dual_level" in str(target) for target in {node.target for node in nodes}):  # forward-mode derivatives
        return True
    return any(result.requires_grad and result.grad_fn is not None for node in nodes for result in results(node))


@memoized()
def rewrite_module(module: GraphModule, settings: Settings, user_inputs: Collection[str] | None = None) -> Report:
    """`user_inputs` names those of an exported program, which may come in any layout. Dynamo guards its own."""
    report, modules = Report(), graphs_of(module)
    if user_inputs is not None and len(modules) > 1 and any(_has_layout_dependence(inner.graph) for inner in modules):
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
            report.extend(_Rewrite(graph, settings, None if user_inputs is None else inputs, inner is not module).run())
        inner.recompile()
    return report


def leave_module(module: GraphModule, settings: Settings, reason: str) -> Report:
    """Changes nothing, and only reports what there is."""
    return Report(left=[entry for inner in graphs_of(module) for entry in _unchanged(inner.graph, settings, reason)])


def _unchanged(graph: Graph, settings: Settings, reason: str) -> list[Entry]:
    ops = (*calls.NORMS, *calls.POOLS, *(calls.LAYERS if settings.layers else ()))
    return [reporting.entry(node, name_of(node), reason) for node in graph.nodes if name_of(node) in ops]


def _has_layout_dependence(graph: Graph) -> bool:
    memory = Memory(graph)
    return any(depends_on_layout(node, memory) for node in graph.nodes)


class _Rewrite:
    def __init__(self, graph: Graph, settings: Settings, free_inputs: list[Node] | None, is_nested: bool) -> None:
        self._graph, self._settings = graph, settings
        # Export records an autocast block inside the program, but not whether there will be one around it.
        self._follows_autocast = free_inputs is not None and not is_nested
        self._report = Report()
        self._left: dict[Node, Entry] = {}
        self._strides = self._read(free_inputs)
        self._converts = settings.only_gains and converts_convolutions(graph, settings.inductor)

    def run(self) -> Report:
        self._build(choice.everything(self._match(self._is_settled)[0]))
        with biases_apart(self._graph, self._strides, self._settings.is_gpu):
            self._build(self._decide(*self._match(self._is_open)))
        expand(self._graph, self._strides, [node for node in self._left if calls.own_op(node)])
        if self._converts:
            self._left |= reporting.relaid(self._graph, self._settings)
            if UPSAMPLING not in self._settings.skip:
                self._report.swapped += transpose_before_upsampling(self._graph, self._strides, self._settings.is_gpu)
        self._strides.restore()
        self._report.left += self._left.values()
        return self._report

    def _read(self, free_inputs: list[Node] | None) -> Strides:
        """Notes the strides that must be kept, and gives each pattern one spelling."""
        simplify(self._graph)
        strides = Strides(self._graph, free_inputs)
        stack_interleaved_writes(self._graph, strides)
        hoist_joins(self._graph)
        return strides

    def _is_settled(self, node: Node) -> bool:
        """Layers that were asked for, and our ops that cannot be handed back, run on the kernels in any case."""
        if (op := calls.own_op(node)) is not None:
            return not self._may_hand_back(node) if self._settings.only_gains else op in calls.LAYERS
        return self._settings.layers and name_of(node) in calls.LAYERS

    def _may_hand_back(self, node: Node) -> bool:
        is_free = calls.own_op(node) not in self._settings.skip and node not in self._strides.pinned
        return self._settings.only_gains and is_free and can_expand(node)

    def _is_open(self, node: Node) -> bool:
        return not self._is_settled(node) and (self._settings.only_gains or name_of(node) not in calls.LAYERS)

    def _match(self, wanted: Callable[[Node], bool]) -> tuple[choice.Choices, Memory | None]:
        found = search.anchors(self._graph, wanted)
        memory = Memory(self._graph) if found.bare else None
        if memory is not None:
            pinned, joins = self._strides.pinned, self._strides.varying_joins
            search.Search(memory, pinned, joins, self._settings.skip).grow(found, self._objection)
        unasked = {node for node in self._graph.nodes if name_of(node) in calls.LAYERS and not self._settings.layers}
        silent = unasked | {node for node in found.left if calls.own_op(node) and not self._may_hand_back(node)}
        self._left |= {node: reporting.entry(node, *why) for node, why in found.left.items() if node not in silent}
        # The search keeps a skipped op out of other matches, but only where it looks for that op too.
        others = search.anchors(self._graph, lambda node: not wanted(node)).bare if self._settings.skip else {}
        skipped = {anchor for anchor, bare in others.items() if bare.op in self._settings.skip}

        def is_allowed(match: Match) -> bool:
            return skipped.isdisjoint(match.members) and (match.anchor not in unasked or products.is_with_a_norm(match))

        choices = {anchor: list(filter(is_allowed, matches)) for anchor, matches in found.matches.items()}
        return {anchor: matches for anchor, matches in choices.items() if matches}, memory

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

    def _decide(self, choices: choice.Choices, memory: Memory | None) -> choice.Plan:
        if memory is None or not self._settings.only_gains:
            return choice.everything(choices)
        neighbours = Neighbours(memory, Layouts(memory, self._converts))
        referee = Referee(neighbours, self._settings)
        plan = choice.gains(choices, neighbours, referee.judge)
        self._report.races += referee.races
        for anchor in choices:
            if anchor not in plan.taken:
                op = choices[anchor][-1].op
                self._left[anchor] = reporting.entry(anchor, op, plan.reasons[anchor], plan.evidence[anchor])
        return plan

    def _build(self, plan: choice.Plan) -> None:
        made: dict[Operand, Node] = {}  # also for each replaced node, since a later match may have it as an operand
        members: set[Node] = set()
        # All are built first, since the graph changes under them.
        matches = sorted(plan.taken.values(), key=lambda match: match.last)
        for match, replacements in [(match, match.results(self._follows_autocast)) for match in matches]:
            self._report.swapped += reporting.taken(match, plan.evidence.get(match.anchor))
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
