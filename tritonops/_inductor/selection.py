"""Picks the few variants that serve a call's sizes best, and the tests of the sizes by which one is taken.

Each variant is the eager plan of some sample. They are compared by a rough model of their time, which has only to tell
a plan that suits a size from one that leaves the GPU idle there, or most of its own threads.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sympy

from .._compat.flat import Variant
from .._compat.symbols import evaluator
from .._core.schedule import Config, Schedule
from .._core.symbolic import example
from .graph_call import Built, GraphCall
from .samples import Sample, leading_sizes

_MOST_VARIANTS = 10  # each lengthens the compile by up to three kernels
_MOST_BUILDS = 20
_GOOD_ENOUGH = 1.2  # times the eager plan: no variant is built for a sample that is served so well
_LEAST_GAIN = 0.015  # of the mean time, for another variant to be worth its compile
_WORST = 8  # ratios count up to this, so that one odd size cannot outweigh many usual ones
_REACH = 6  # octaves from the example, at which a sample counts a third as much

# The model. Times are in bytes that memory could have moved.
_LAUNCH = 40_000  # for each multiprocessor
_BUSY_THREADS = 384  # likewise: fewer do not hide memory's latency
_IDLE_LANES = 0.85  # time grows as this power of the lanes, when most have nothing to do
_REREAD = 1.25  # for a kernel that reads its input again, from L2, and so waits for memory once more
_NARROW_LOADS, _WIDE_OFFSETS = 0.7, 0.3  # the time that they add
# For each doubling of a knob, since the heuristic knows more than this model, and a measurement more still.
_PER_KNOB, _PER_TUNED_KNOB = 0.04, 0.2
_OTHER_ALGORITHM = 3  # doublings


class _Rule(NamedTuple):
    variant: Variant
    tests: Sequence[sympy.Basic]
    holds: np.ndarray  # by sample, as are the ratios
    ratios: np.ndarray


def select(call: GraphCall, samples: Sequence[Sample], general: Built) -> list[Variant]:
    """The first whose conditions hold is to run. The last is `general`, which has none."""
    judge = _Judge(call, samples)
    pool, tried = [(general.variant, judge.ratios(general))], set[int]()
    for config in call.all_rounders:
        for choose in (min, max):
            built = call.build(choose(samples, key=lambda sample: sample.alignment).sizes, config, assuming=True)
            pool.append((built.variant, judge.ratios(built)))
    for _ in range(_MOST_BUILDS):
        seed = judge.worst_served(np.min([ratios for _, ratios in pool], axis=0), tried)
        if seed is None:
            break
        for config in samples[seed].configs():
            built = call.build(samples[seed].sizes, config, assuming=True)
            if all(each.is_Relational and not each.is_Equality for each in built.limits):  # not for this size alone
                pool.append((built.variant, judge.ratios(built)))
                break
    return [replace(rule.variant, conditions=(*rule.tests, *rule.variant.conditions)) for rule in judge.rules(pool)]


class _Judge:
    def __init__(self, call: GraphCall, samples: Sequence[Sample]) -> None:
        self._samples, self._symbols = samples, list(call.example)
        self._eager = [sample.request.schedule(sample.config) for sample in samples]
        leads = leading_sizes(call)
        octaves = np.log2([self._at_samples(lead) for lead in leads or [1]])
        weights = 1 / (1 + np.square((octaves - octaves[:, :1]) / _REACH).sum(0)) ** 1.5
        self._weights = weights / weights.sum()
        features = dict.fromkeys(sympy.Mul(*part) for part in (*zip(leads), leads, leads[1:], leads[:-1]) if part)
        tests: dict[bytes, tuple[sympy.Basic, ...]] = {np.ones(len(samples), bool).tobytes(): ()}
        for feature in features:
            values = self._at_samples(feature)
            for bound in (3 << n >> 1 for n in range(int(values.max()).bit_length())):
                tests.setdefault((values <= bound).tobytes(), (sympy.Le(feature, bound, evaluate=False),))
                tests.setdefault((values > bound).tobytes(), (sympy.Gt(feature, bound, evaluate=False),))
        self._tests, self._passes = list(tests.values()), np.array([np.frombuffer(each, bool) for each in tests])

    def ratios(self, built: Built) -> np.ndarray:
        """Of its time to the eager plan's, at each sample. Infinite where it may not run."""
        variant, ratios = built.variant, []
        programs = [math.prod(call.grid) for call in variant.calls]
        rooms = [limit.args for limit in built.limits if isinstance(limit, sympy.LessThan)]
        uneven, wide = ([each for each in built.declined if each.is_Equality == kind] for kind in (True, False))
        is_valid = evaluator(self._symbols, variant.conditions)
        evaluate = evaluator(self._symbols, (programs, rooms, uneven, wide))
        for sample, eager in zip(self._samples, self._eager, strict=True):
            if not all(is_valid(*sample.sizes.values())):
                ratios.append(math.inf)
                continue
            programs, rooms, uneven, wide = evaluate(*sample.sizes.values())
            own = [launch.programs for launch in eager.launches]
            threads = _threads(built.schedule, programs) / _threads(eager, own)
            lanes = max([1, threads, *(most / n for n, most in rooms)])
            slowness = lanes**_IDLE_LANES * (1 + _NARROW_LOADS * sum(uneven) / max(len(uneven), 1))
            ratio = max(1, _time(sample, built.schedule, programs, slowness) / _time(sample, eager, own, 1))
            ratio *= 1 + _distance(built.config, sample.config) * (_PER_TUNED_KNOB if sample.is_tuned else _PER_KNOB)
            ratios.append(min(ratio, _WORST) * (1 + _WIDE_OFFSETS * any(wide)))
        return np.array(ratios) ** 1.5

    def worst_served(self, ratios: np.ndarray, tried: set[int]) -> int | None:
        """The middle one of those with one configuration that lose most together. All those count as `tried` then."""
        groups = collections.defaultdict(list)
        for i, sample in enumerate(self._samples):
            if ratios[i] > _GOOD_ENOUGH and i not in tried:
                groups[sample.config, sample.alignment].append(i)
        if not groups:
            return None
        group = max(groups.values(), key=lambda group: self._weights[group] @ (ratios[group] - 1))
        group.sort(key=lambda i: self._samples[i].request.bytes_moved())
        seed = 0 if 0 in group else group[len(group) // 2]
        tried.add(seed)
        return seed

    def rules(self, pool: Sequence[tuple[Variant, np.ndarray]]) -> list[_Rule]:
        """Adds the rule that gains most, for as long as one is worth it."""
        rules = [_Rule(pool[0][0], (), self._passes[0], pool[0][1])]
        for _ in range(2 * _MOST_VARIANTS):
            longer = min((self._with(rules, *each) for each in pool), key=self._loss)
            if len(rules) == _MOST_VARIANTS or self._loss(longer) > self._loss(rules) - _LEAST_GAIN:
                break
            rules = longer
            for rule in rules[:-1]:  # which the new one may have made needless
                others = [each for each in rules if each is not rule]
                rules = others if self._loss(others) < self._loss(rules) + _LEAST_GAIN / 2 else rules
        return rules

    def _with(self, rules: Sequence[_Rule], variant: Variant, losses: np.ndarray) -> list[_Rule]:
        """And with the best rule for this variant: up to two tests, before all others but those for aligned sizes."""
        before = [] if _is_aligned(variant) else [rule for rule in rules[:-1] if _is_aligned(rule.variant)]
        valid = np.isfinite(losses)
        reached = valid & ~np.any([rule.holds for rule in before], axis=0)
        gains = (self._passes * np.where(reached, (_served(rules) - losses) * self._weights, 0)) @ self._passes.T
        i, j = np.unravel_index(np.argmax(gains.round(4)), gains.shape)  # of equals the first, with the fewest tests
        rule = _Rule(variant, self._tests[i] + self._tests[j], valid & self._passes[i] & self._passes[j], losses)
        return [*before, rule, *rules[len(before) :]]

    def _loss(self, rules: Sequence[_Rule]) -> float:
        return float(self._weights @ _served(rules))

    def _at_samples(self, size: sympy.Expr) -> np.ndarray:
        evaluate = evaluator(self._symbols, size)
        return np.array([evaluate(*sample.sizes.values()) for sample in self._samples], float)


def _distance(a: Config | None, b: Config) -> float:
    if a is None or a.algorithm != b.algorithm:
        return _OTHER_ALGORITHM
    knobs = dict(a.knobs)
    return min(2 * _OTHER_ALGORITHM, sum(abs(math.log2((knobs.get(name) or 0.5) / (n or 0.5))) for name, n in b.knobs))


def _is_aligned(variant: Variant) -> bool:
    return any(condition.is_Equality for condition in variant.conditions)


def _served(rules: Sequence[_Rule]) -> np.ndarray:
    return np.select([rule.holds for rule in rules], [rule.ratios for rule in rules])


def _threads(schedule: Schedule, programs: Sequence[int]) -> int:
    return sum(n * launch.options["num_warps"] for launch, n in zip(schedule.launches, programs, strict=True))


def _time(sample: Sample, schedule: Schedule, programs: Sequence[int], slowness: float) -> float:
    """Of these launches with so many programs each, on the sample's tensors."""
    request, target = sample.request, schedule.target
    views = {view.slot: view for view in (*request.given.values(), *request.results)}
    rereads = len(programs) == 1 and example(schedule.reread_bytes)
    slowness, total = (slowness * _REREAD, _LAUNCH * target.multiprocessors / 3) if rereads else (slowness, 0)
    turns = collections.Counter(launch.name for launch in schedule.launches)  # one kernel's launches share its bytes
    for launch, n in zip(schedule.launches, programs, strict=True):
        nbytes = sum(views[slot].nbytes for slot in {view.slot for view in launch.tensors if view} & views.keys())
        busy = n * launch.options["num_warps"] * target.warp_size / (_BUSY_THREADS * target.multiprocessors)
        total += _LAUNCH * target.multiprocessors + nbytes / turns[launch.name] * slowness / min(busy, 1)
    return total
