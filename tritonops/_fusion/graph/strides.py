"""Lets fused results keep the layout that suits the kernels, up to the first user that could tell the difference.

A tensor is *loose* when its strides may differ from those that it had in the original graph. Looseness passes through
the ops that are known to take any layout. Before any other user, and before the graph's output, the original strides
are restored. That is done where the memory is allocated, so that all views of it stay views of one tensor.

Dynamo guards the strides of a graph's inputs, so the recorded strides are the original ones. An exported program takes
inputs in any layout, and there the original strides are known only for tensors whose layout does not follow the inputs.
So what leads up to a node whose *values* depend on a layout is *pinned*, and is not replaced at all.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from torch.fx import Graph, Node

from ..._core.geometry import dense_strides
from . import layouts
from .calls import name_of
from .derived import aten, derive, emit, hand_over, permuted
from .layouts import Trial, telling_strides
from .memory import Memory
from .metadata import Operand, example_order, example_sizes, example_strides, is_tensor, results, same_shape, value
from .probe import Spec

_MOST_MODELS = 200  # earlier tensors among which one with the right layout is sought


class Strides:
    """Made before the graph is changed. `free_inputs` is None where the strides of all inputs are guarded."""

    def __init__(self, graph: Graph, free_inputs: Sequence[Node] | None) -> None:
        self._graph, self._are_guarded = graph, free_inputs is None
        self._replacements: set[Node] = set()
        self._loose: set[Node] = set()
        self._originals: dict[Node, Node] = {}
        self._independent: set[Node] = set()
        self._single_cells: set[Node] = set()
        self._trials: list[Trial] = []
        self.pinned: set[Node] = set()
        self.varying_joins: set[Node] = set()  # their layout follows the inputs, and no earlier tensor has their shape
        if free_inputs is None and not any(map(layouts.is_traced_otherwise, graph.nodes)):
            return  # the recorded strides are all that there is to know
        memory = Memory(graph)
        self._trials = layouts.trials(graph, memory, free_inputs or ())
        if free_inputs is not None:
            self._independent = layouts.independent_of_inputs(graph)
            for node in reversed(graph.nodes):
                if node in self.pinned or layouts.depends_on_layout(node, memory):
                    self.pinned |= {node, *(x for x in node.all_input_nodes if results(x))} - self._independent
            joins = (node for node in graph.nodes if name_of(node) in ("cat", "pad"))
            self.varying_joins = set(filter(self._varies, joins))
            self._single_cells = self._single_cells_that_show() - self._independent
            self.pinned |= self._single_cells

    def replace(self, old: Node, new: Node) -> None:
        """Makes the users of `old` use `new`, which has the same values in some layout."""
        before, after = ([example_strides(x) for x in results(node)] for node in (old, new))
        if before != after or old in self._loose or self._trials:
            self._loose.add(new)
        self._replacements.add(new)
        self.stands_for(old, new)
        new.meta = old.meta  # later nodes were traced with the original strides
        old.replace_all_uses_with(new)

    def stands_for(self, old: Node, new: Node) -> None:
        """Notes that `new` is to have the strides of `old`."""
        self._originals[new] = self._originals.get(old, old)

    def restore(self) -> None:
        """To be called once all replacements are made."""
        if not self._loose:
            return
        memory = Memory(self._graph)
        seen = self._seen(memory)
        early = self._too_late_to_mend(seen, memory)
        trials = self._new_trials()
        for node in list(self._graph.nodes):
            has_loose_operand = not self._loose.isdisjoint(node.all_input_nodes)
            if has_loose_operand and results(node) and not layouts.is_always_contiguous(node):
                self._loose.add(node)
                if layouts.is_plain_view(node) and not memory.shows_aliasing(node):
                    node.target = "reshape" if node.op == "call_method" else aten.reshape.default
            for trial in trials:
                layouts.replay(node, trial, memory.effects[node].is_opaque)
            if node in early:
                self._put_back(node, min(node.users), trials)
            elif node in self._loose and node in seen and is_tensor(node) and self._allocates(node, memory):
                self._put_back(node, min(user for user in node.users if self._minds(user, memory)), trials)

    def _allocates(self, node: Node, memory: Memory) -> bool:
        """Whether no tensor that is still in use shares its memory in a way that can show."""
        is_private_copy = name_of(node) == "contiguous" and not memory.shows_aliasing(node)
        return node in self._replacements or is_private_copy or not memory.sources(node)

    def _sees_strides(self, user: Node, memory: Memory) -> bool:
        return user.op == "output" or user in self.pinned or not layouts.takes_any_layout(user, memory)

    def _seen(self, memory: Memory) -> set[Node]:
        """The tensors whose strides a user could see, directly or through a view."""
        seen = set[Node]()
        for node in reversed(self._graph.nodes):
            if self._sees_strides(node, memory):
                seen.update(node.all_input_nodes)
            if node in seen and not self._allocates(node, memory):
                seen.update(memory.sources(node))
        return seen

    def _minds(self, user: Node, memory: Memory) -> bool:
        """Whether it sees the strides or keeps a view. Any other user has only read values."""
        if user not in memory.effects:  # it restores another tensor, in the layout of this one
            return False
        return self._sees_strides(user, memory) or bool(memory.effects[user].shares or memory.effects[user].writes)

    def _put_back(self, node: Node, user: Node, trials: list[Trial]) -> None:
        """From this user on."""
        model = self._model_for(node, trials)
        if model is node:
            return
        original = self._originals.get(node, node)
        example = self._trials[0].get(original) if self._trials else None
        order = layouts.order_of(example) if isinstance(example, Spec) else example_order(node)
        made: dict[Operand, Node] = {}
        with self._graph.inserting_before(user):
            copy = emit(_dense_in(order, node) if model is None else _laid_out_like(model, node), node, made)
        hand_over(node, copy)
        for trial in trials:
            for new in made.values():
                layouts.replay(new, trial)
        if not self._are_guarded and original not in self._independent:
            self._loose.add(copy)

    # What follows is for exported programs, where a tensor's original layout may follow that of the inputs.

    def _new_trials(self) -> list[Trial]:
        """To replay the changed graph in."""
        varying = self._trials if len(self._trials) > 1 else []
        return [{node: spec for node, spec in trial.items() if node.op == "placeholder"} for trial in varying]

    def _wanted(self, node: Node) -> list[tuple[int, ...] | None]:
        return [telling_strides(trial.get(self._originals.get(node, node))) for trial in self._trials]

    def _varies(self, node: Node) -> bool:
        return len(set(self._wanted(node))) > 1

    def _single_cells_that_show(self) -> set[Node]:
        """A pad or a resize picks its layout even by the strides of a 1 x 1 image, which no copy can put back.

        They are needed wherever no earlier tensor could be the model for the larger result.
        """
        found = set[Node]()
        for node in reversed(self._graph.nodes):
            operands = list(filter(is_tensor, node.all_input_nodes))
            if not operands or not (node in found or self._varies(node)) or any(map(self._varies, operands)):
                continue
            models = (x for x in itertools.islice(layouts.earlier_tensors(node), _MOST_MODELS) if same_shape(x, node))
            if node in found or self._wanted(node) not in map(self._wanted, models):
                found.update(operands)
        return found

    def _agreement(self, model: Node, node: Node, trials: list[Trial]) -> int:
        """In how many trials `model` lies as `node` is to. None count unless it does so in the example."""
        found, wanted = [telling_strides(trial.get(model)) for trial in trials], self._wanted(node)
        return sum(map(operator.eq, found, wanted)) if found[0] == wanted[0] and same_shape(model, node) else 0

    def _model_for(self, node: Node, trials: list[Trial]) -> Node | None:
        """A tensor whose layout follows the inputs as that of `node` did, perhaps itself. None for a fixed layout."""
        wanted = self._wanted(node)
        if len(set(wanted)) < 2:
            return node if node in self._single_cells and 1 in example_sizes(node) else None
        agreement = functools.partial(self._agreement, node=node, trials=trials)
        if agreement(node) == len(wanted):
            return node
        model = max((node, *itertools.islice(layouts.earlier_tensors(node), _MOST_MODELS)), key=agreement)
        return model if agreement(model) > wanted.count(wanted[0]) else None

    def _too_late_to_mend(self, seen: set[Node], memory: Memory) -> set[Node]:
        """The replacements that have to be restored at once, since what they lead to has no model for its layout."""
        if not (trials := self._new_trials()):
            return set()
        for node, trial in itertools.product(self._graph.nodes, trials):
            layouts.replay(node, trial, memory.effects[node].is_opaque)
        lost = set[Node]()
        for node in reversed(self._graph.nodes):
            if node in seen and self._varies(node):
                model = self._model_for(node, trials)
                if model is None or self._agreement(model, node, trials) < len(trials):
                    lost.add(node)
            if node in lost and self._originals.get(node, node) not in self._independent:
                lost.update(node.all_input_nodes)
        replaced = (node for node in lost & self._replacements if is_tensor(node) and node.users)
        return {node for node in replaced if self._agreement(node, node, trials) < len(trials)}


def is_dense(node: Node) -> bool:
    """Whether it fills its memory, in some order of its dims. Only such a tensor can be given its strides back."""
    shape = example_sizes(node)
    pairs = zip(shape, example_strides(node), dense_strides(shape, example_order(node)), strict=True)
    return all(n == 1 or stride == dense for n, stride, dense in pairs)


def _laid_out_like(model: Node, node: Node) -> Operand:
    return derive(aten.copy_.default, derive(aten.empty_like.default, model, dtype=value(node).dtype), node)


def _dense_in(order: list[int], node: Node) -> Operand:
    """`node`, dense in this order of its dims. It is copied only if it lies otherwise."""
    dense = derive(aten.contiguous.default, permuted(node, order))
    if 1 in example_sizes(node):  # torch tells memory formats apart by the strides of such dims too
        dense = derive(aten.view_as.default, derive(aten.flatten.using_ints, dense), dense)
    return permuted(dense, [order.index(d) for d in sorted(order)])
