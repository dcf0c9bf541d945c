"""Gives a rewritten graph's tensors their original strides back, wherever something could tell the difference.

Our ops lay out their results as suits the kernels, which may not be how torch's ops did. Most users of a tensor do not
care, so it is left that way for as long as possible. It is copied only in front of a user that may care, such as an op
that we know nothing about, or the graph's output. Such a tensor, whose strides may not be the original ones, is called
*loose*.

Under Dynamo the inputs' strides are guarded, so the original strides are known. An exported program accepts inputs in
any layout, and its tensors' strides follow theirs. So the graph is replayed, without data, for several layouts of the
inputs: these are the *trials*. The copy then takes its layout from another tensor, its *model*, which had the right one
in every trial.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from ..._core.geometry import dense_strides, same_walk
from ..._core.symbolic import known
from . import layouts
from .calls import name_of
from .derived import aten, cast, derive, emit, hand_over, permuted, size, unpermuted
from .layouts import Trial
from .memory import Memory
from .metadata import (
    Operand,
    example_order,
    example_sizes,
    example_strides,
    is_float_tensor,
    is_tensor,
    results,
    same_shape,
    same_sizes,
    value,
)
from .probe import Spec, describe

_MOST_MODELS = 200  # earlier tensors that are tried as a model


class _Way(NamedTuple):
    """To lay out a tensor. With no model, it gets the order of dims that it had in the example."""

    model: Node | None = None  # may be the tensor itself, which then needs no copy
    by_format: bool = False  # take from the model only whether it is channels-last. It may then be larger


class Strides:
    """Made before the graph is changed. `free_inputs` is None where the strides of all inputs are guarded."""

    def __init__(self, graph: Graph, free_inputs: Sequence[Node] | None) -> None:
        self._graph, self._are_guarded = graph, free_inputs is None
        self._replacements: set[Node] = set()
        self._loose: set[Node] = set()
        self._originals: dict[Node, Node] = {}  # for each new node, the one of the original graph that it stands for
        self._independent: set[Node] = set()  # the same for every layout of the inputs
        self.pinned: set[Node] = set()  # no op may replace these, since later values depend on their layout
        self.varying_joins: set[Node] = set()  # no op may write into these, since they follow the inputs' layout
        self._trials = layouts.trials(graph, free_inputs or ())
        if self._are_guarded:
            # A trial tells more than the trace only where it has corrected a fake kernel.
            if all(spec == describe(value(node)) for node, spec in self._trials[0].items() if is_tensor(node)):
                self._trials = []
            return
        memory, self._independent = Memory(graph), layouts.independent_of_inputs(graph)
        for node in reversed(graph.nodes):
            if node in self.pinned or layouts.depends_on_layout(node, memory):
                self.pinned |= {node, *(x for x in node.all_input_nodes if results(x))} - self._independent
        self.varying_joins = {node for node in graph.nodes if name_of(node) in ("cat", "pad") and self._varies(node)}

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
        """Adds the copies. To be called once all replacements are made."""
        if not self._loose:
            return
        memory = Memory(self._graph)
        exposed = self._exposed(memory)
        at_once = self._to_restore_at_once(exposed)
        trials = self._new_trials()
        for node in list(self._graph.nodes):
            has_loose_operand = not self._loose.isdisjoint(node.all_input_nodes)
            if has_loose_operand and results(node) and name_of(node) not in layouts.ALWAYS_CONTIGUOUS:
                self._loose.add(node)
                if layouts.is_plain_view(node) and not memory.shows_aliasing(node):  # `view` refuses some layouts
                    node.target = "reshape" if node.op == "call_method" else aten.reshape.default
            for trial in trials:
                layouts.replay(node, trial)
            if node in at_once:
                self._put_back(node, min(node.users), trials)
            elif node in self._loose and node in exposed and is_tensor(node) and self._owns_memory(node, memory):
                self._put_back(node, min(user for user in node.users if self._needs_the_copy(user, memory)), trials)

    def _owns_memory(self, node: Node, memory: Memory) -> bool:
        """Only such a tensor is copied. A copy of a view would no longer share memory with the other views."""
        is_private_copy = name_of(node) == "contiguous" and not memory.shows_aliasing(node)
        return node in self._replacements or is_private_copy or not memory.sources(node)

    def _sees_strides(self, user: Node, memory: Memory) -> bool:
        return user.op == "output" or user in self.pinned or not layouts.takes_any_layout(user, memory)

    def _exposed(self, memory: Memory) -> set[Node]:
        """The tensors whose strides a user could see, directly or through a view."""
        exposed = set[Node]()
        for node in reversed(self._graph.nodes):
            if self._sees_strides(node, memory):
                exposed.update(node.all_input_nodes)
            if node in exposed and not self._owns_memory(node, memory):
                exposed.update(memory.sources(node))
        return exposed

    def _needs_the_copy(self, user: Node, memory: Memory) -> bool:
        """Whether it sees the strides, keeps a view or writes. A user that only reads values can have the original."""
        if user not in memory.effects:  # `restore` has added it, with this tensor as the model for another
            return False
        return self._sees_strides(user, memory) or bool(memory.effects[user].shares or memory.effects[user].writes)

    def _put_back(self, node: Node, user: Node, trials: list[Trial]) -> None:
        """Gives this user, and all later ones, `node` with its original strides."""
        way = self._best_way(node, trials)
        if way == _Way(node):
            return
        laid_out = _dense_in(self._order(node), node) if way.model is None else _like(way.model, node, way.by_format)
        made: dict[Operand, Node] = {}
        with self._graph.inserting_before(user):
            copy = emit(laid_out, node, made)
        hand_over(node, copy)
        for trial, new in itertools.product(trials, made.values()):
            layouts.replay(new, trial)
        if not self._are_guarded and self._originals.get(node, node) not in self._independent:
            self._loose.add(copy)  # it is right for the layouts that were tried, and perhaps not for others

    def _order(self, node: Node) -> list[int]:
        """Of its dims in the original graph, for the example."""
        example = self._wanted(node)[0] if self._trials else None
        return layouts.order_of(example) if isinstance(example, Spec) else example_order(node)

    # What follows matters only to exported programs, whose tensors' layouts vary with those of the inputs.

    def _new_trials(self) -> list[Trial]:
        """The same layouts of the inputs, to replay the changed graph in."""
        varying = self._trials if len(self._trials) > 1 else []
        return [{node: spec for node, spec in trial.items() if node.op == "placeholder"} for trial in varying]

    def _wanted(self, node: Node) -> list[Hashable]:
        """What the original graph had here, in each trial."""
        return [trial.get(self._originals.get(node, node)) for trial in self._trials]

    def _varies(self, node: Node) -> bool:
        return len({spec.strides for spec in self._wanted(node) if isinstance(spec, Spec)}) > 1

    def _best_way(self, node: Node, trials: list[Trial]) -> _Way:
        """The cheapest of those that are right in the most important trials."""
        if not self._varies(node):
            return _Way()
        if all(self._score(_Way(node), node, trials)):
            return _Way(node)
        return max(self._ways(node), key=lambda way: self._score(way, node, trials))

    def _ways(self, node: Node) -> Iterator[_Way]:
        """The cheapest first."""
        earlier = list(itertools.islice(layouts.earlier_tensors(node), _MOST_MODELS))
        yield from (_Way(node), _Way(), *(_Way(x) for x in earlier if same_shape(x, node)))
        yield from (_Way(x, by_format=True) for x in earlier if is_float_tensor(x) and _covers(x, node))

    def _score(self, way: _Way, node: Node, trials: list[Trial]) -> list[bool]:
        """For each trial, whether the elements would lie as they should; then, whether all strides would be the same.

        The two differ in dims of size 1. Their strides move no element, but decide the layout of a later pad or resize.
        """
        placed, equal = [], []
        for trial, wanted in zip(trials, self._wanted(node), strict=True):
            found = wanted if way.model is None else trial.get(way.model)
            if not isinstance(wanted, Spec) or not isinstance(found, Spec):
                return [False]
            if way.by_format:
                found = layouts.by_format(found._replace(shape=wanted.shape), wanted)
            elif way.model is not node:
                found = layouts.dense(found, self._order(node) if way.model is None else layouts.order_of(found))
            placed.append(same_walk(wanted.shape, found.strides, wanted.strides))
            equal.append(found.strides == wanted.strides)
        return placed + equal

    def _to_restore_at_once(self, exposed: set[Node]) -> set[Node]:
        """Replacements that must not stay loose, since they lead to an exposed tensor that has no model.

        Once they have their original strides, the ops behind them give that tensor its own.
        """
        if not (trials := self._new_trials()):
            return set()
        for node, trial in itertools.product(self._graph.nodes, trials):
            layouts.replay(node, trial)
        needed = set[Node]()  # the tensors without a model, and all that their layout follows from
        for node in reversed(self._graph.nodes):
            is_open = node in exposed and self._varies(node)
            if is_open and not all(self._score(self._best_way(node, trials), node, trials)):
                needed.add(node)
            if node in needed and self._originals.get(node, node) not in self._independent:
                needed.update(node.all_input_nodes)
        replaced = (node for node in needed & self._replacements if is_tensor(node) and node.users)
        return {node for node in replaced if not all(self._score(_Way(node), node, trials))}


def is_dense(node: Node) -> bool:
    """Whether it fills its memory, in some order of its dims. Only such a tensor can be given its strides back."""
    shape = example_sizes(node)
    return same_walk(shape, example_strides(node), dense_strides(shape, example_order(node)))


def _covers(model: Node, node: Node) -> bool:
    sizes, wanted = value(model).shape, value(node).shape
    return len(sizes) == len(wanted) and all(known(n >= least) for n, least in zip(sizes, wanted, strict=True))


def _like(model: Operand, node: Node, by_format: bool) -> Operand:
    """A copy of `node`, laid out by a model."""
    if not by_format:
        return derive(aten.copy_.default, derive(aten.empty_like.default, model, dtype=value(node).dtype), node)
    for d, n in enumerate(value(node).shape):
        if not same_sizes([n], [value(model).shape[d]]):
            model = derive(aten.narrow.default, model, d, 0, size(node, d))
    # No call allocates by another tensor's memory format alone, but `cat` gives its result that.
    return derive(aten.copy_.default, cast(derive(aten.cat.default, [model]), value(node).dtype), node)


def _dense_in(order: list[int], node: Node) -> Operand:
    """`node`, dense in this order of its dims. It is copied only if it lies otherwise."""
    dense = derive(aten.contiguous.default, permuted(node, order))
    if 1 in example_sizes(node):  # `contiguous` leaves the strides of such dims as they are, and a view sets them anew
        dense = derive(aten.view_as.default, derive(aten.flatten.using_ints, dense), dense)
    return unpermuted(dense, order)
