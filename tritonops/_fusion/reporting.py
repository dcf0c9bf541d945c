"""The report's entries for the calls of a graph."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Graph, Node

from .._core.report import Evidence, GraphEntry
from .decide.layouts import relaid_weights
from .graph.biases import is_bias
from .graph.calls import name_of, place
from .graph.metadata import example_bytes, value
from .match.match import Match
from .settings import Settings


def site_of(node: Node) -> int:
    """The modules and the lines of code that made this call."""
    modules = (node.meta.get("nn_module_stack") or {}).values()
    return hash((*map(str, modules), node.meta.get("stack_trace") or place(node)))


def entry(node: Node, kind: str, outcome: str, evidence: Evidence | None = None) -> GraphEntry:
    made = GraphEntry(place(node), kind, outcome)
    made.site, made.evidence = site_of(node), evidence
    return made


def taken(match: Match, evidence: Evidence | None) -> Iterator[GraphEntry]:
    """One for each call of the op. The first has the times of them all."""
    for each in match.launches:
        notes = ["with the convolution's bias"] * any(map(is_bias, each.members))
        notes += ["returning the sum"] * bool(each.arguments.get("return_sum"))
        yield entry(each.anchor, " + ".join(each.steps), ", ".join([each.op, *notes]), evidence)
        evidence = None if evidence and evidence.times else evidence


def relaid(graph: Graph, settings: Settings) -> dict[Node, GraphEntry]:
    """No rewrite can spare this cost, since it may neither keep a copy of a weight nor change one."""
    found = {node: weight for node, weight in relaid_weights(graph).items() if settings.is_gpu(value(node).device)}
    found = {node: w for node, w in found.items() if w.op == "placeholder" or not settings.inductor.get("freezing")}
    megabytes = sum(map(example_bytes, set(found.values()))) / 1e6
    reason = (
        f"Inductor copies their {megabytes:,.1f} MB of weights to channels-last at every call; "
        "model.to(memory_format=torch.channels_last) does it once"
    )
    return {node: entry(node, name_of(node), reason) for node in found}
