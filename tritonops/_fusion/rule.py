"""Chooses which chains to replace: all that there are, or those that make the graph faster than Inductor alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torch.fx import Node

from . import costs
from .chains import Chain
from .passes import Passes
from .values import is_small

Choices = Mapping[Chain, Sequence[Chain]]  # for each core its chains, the longest first
Plan = dict[Chain, Chain]  # for each core that is taken, the chain

_REACH = 120  # steps on either side that one choice is taken to affect, which keeps deep models linear in time


def everything(choices: Choices) -> Plan:
    """The longest chain of each core that repeats no pass. Those that take in another core have first choice."""
    plan: Plan = {}
    claims: dict[Node, list[Chain]] = defaultdict(list)
    roots = {core.root for core in choices}
    options = [(core, chain) for core, chains in choices.items() for chain in chains if not _repeats(chain)]
    for core, chain in sorted(options, key=lambda option: len(option[1].members & roots) == 1):
        if core not in plan and not any(chain.excludes(rival) for member in chain.members for rival in claims[member]):
            plan[core] = chain
            for member in chain.members:
                claims[member].append(chain)
    return plan


def _repeats(chain: Chain) -> bool:
    return any(not is_small(member, chain.input) for member in chain.staying)


def gains(choices: Choices, passes: Passes) -> tuple[Plan, dict[Chain, str]]:
    """The plan, and why each other core is left."""
    plan: Plan = {}
    reasons: dict[Chain, str] = {}
    roots = {core.root: core for core in choices}
    for region in passes.regions():
        local = {roots[node]: choices[roots[node]] for node in region if node in roots}
        if not local:
            continue
        # Norms along a residual stream gain only together, so the search starts from both ends.
        plans = [{}, *(_improved(start, local, region, passes) for start in ({}, everything(local)))]
        best = min(plans, key=lambda plan: passes.cost(region, plan.values()))
        plan |= best
        reasons |= {core: _reason(core, local[core], best, region, passes) for core in local if core not in best}
    return plan, reasons


def _near(core: Chain, region: list[Node]) -> list[Node]:
    at = region.index(core.root)
    return region[max(at - _REACH, 0) : at + _REACH]


def _with(plan: Plan, core: Chain, chain: Chain | None) -> Plan:
    others = {key: kept for key, kept in plan.items() if key is not core and not (chain and chain.excludes(kept))}
    return others if chain is None else others | {core: chain}


def _improved(plan: Plan, choices: Choices, region: list[Node], passes: Passes) -> Plan:
    """Makes the best choice for one core after another."""
    for core, chains in choices.items():
        run = _near(core, region)
        options = [_with(plan, core, chain) for chain in (None, *chains)]
        plan = min(options, key=lambda option: passes.cost(run, option.values()))
    return plan


def _reason(core: Chain, chains: Iterable[Chain], plan: Plan, region: list[Node], passes: Passes) -> str:
    run = _near(core, region)
    without = passes.cost(run, plan.values())
    loss, best = min(
        ((passes.cost(run, _with(plan, core, c).values()) - without, c) for c in chains), key=lambda p: p[0]
    )
    margin = costs.CALL + costs.DOUBT * passes.steps_of(best)[best.last].cost
    if loss > margin + costs.LAUNCH / 2:
        return "Inductor fuses it with its neighbours, which saves a pass or a launch"
    return "Inductor's kernel is about as fast, and costs the host less"
