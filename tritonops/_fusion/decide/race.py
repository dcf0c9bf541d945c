"""The race: finds each match's stored verdict, and on request measures those that have none."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Mapping, Sequence

import torch

from ... import _configs
from ..._configs import store
from ..._configs.table import Entry, Stack, TableError, Verdict
from ..._core.report import Evidence
from ..._core.target import target_of
from ..._runtime.planning import plans
from ..._tuning import search, sites
from ..._tuning.worker import WorkerError
from ..graph.metadata import value
from ..match.match import Match
from ..settings import Settings
from .neighbours import Neighbours
from .sites import Cut, Cutter

_TO_COMPILE, _TO_TUNE, _TO_TIME = 60, 180, 180  # seconds for one kind of site. The first is a part of the second
# How the result is run and wrapped says nothing about a site's kernels, and would keep it from being timed.
_NOT_FOR_SITES = ("triton.cudagraph", "cpp_wrapper", "fx_wrapper", "freezing", "trace.", "aot_inductor")


class Referee:
    def __init__(self, neighbours: Neighbours, settings: Settings) -> None:
        self._neighbours, self._measures = neighbours, settings.replace == "measured"
        self._stack = Stack.current(cuda_graphs=bool(settings.inductor.get("triton.cudagraphs")))
        self._options = {
            name: option
            for name, option in settings.inductor.items()
            if isinstance(option, (bool, int, float, str)) and not name.startswith(_NOT_FOR_SITES)
        }
        self._tuner: search.Tuner | None = None
        self.races = 0

    def judge(self, matches: Sequence[Match]) -> Mapping[Match, Evidence]:
        """For those of which there is something to say."""
        devices = {match: value(match.input).device for match in matches}
        tables = {device: store.cached(target_of(device).name) for device in set(devices.values())}
        if not self._measures and not any(table.verdicts for table in tables.values()):
            return {}
        cutter = Cutter(self._neighbours)
        cuts = {match: Cut(match, cutter) for match in matches}
        kinds = {(devices[match], cut.key): cut for match, cut in cuts.items()}
        stored = {(device, key): tables[device].verdicts.get((self._stack, key)) for device, key in kinds}
        found = {kind: Evidence(verdict.times) for kind, verdict in stored.items() if verdict}
        if self._measures:
            found |= self._run({kind: cut for kind, cut in kinds.items() if kind not in found})
        return {match: found[kind] for match, cut in cuts.items() if (kind := (devices[match], cut.key)) in found}

    def _run(self, cuts: Mapping[tuple[torch.device, str], Cut]) -> dict[tuple[torch.device, str], Evidence]:
        found = {}
        with contextlib.ExitStack() as stack:
            for number, ((device, key), cut) in enumerate(cuts.items(), 1):
                try:
                    _require_measurable(device)
                    self._tuner = self._tuner or stack.enter_context(search.Tuner())
                    evidence = self._race(self._tuner, cut, device)
                except (WorkerError, TableError, sites.UnmeasurableError) as error:
                    evidence = Evidence(failure=str(error).partition("\n")[0][:200])
                found[device, key] = evidence
                if self._tuner is not None:
                    _say(f"[{number}/{len(cuts)}] {cut.name}: {evidence}")
        return found

    def _race(self, tuner: search.Tuner, cut: Cut, device: torch.device) -> Evidence:
        """Nothing is stored until all has gone well."""
        start, site, name = time.monotonic(), cut.site(), target_of(device).name
        torch.cuda.empty_cache()  # the measuring process cannot use what this one's allocator holds in reserve
        entries: list[Entry] = []
        for workload in tuner.run(sites.calls_of, site, device, deadline=start + _TO_TUNE):
            if not _configs.is_tuned(workload.request(target=target_of(device))):
                found = tuner.start(workload, target_of(device))
                found.screen(deadline=start + _TO_COMPILE)
                tuner.measure(found, device, deadline=start + _TO_TUNE)
                entries += filter(None, [found.entry()])
                if found.failure:
                    _say(f"could not tune {workload.name}: {found.failure}")
        arguments = (self._options, entries, self._stack.cuda_graphs, search.Stopwatch)
        heats = tuner.run(sites.heats_of, site, device, *arguments, deadline=time.monotonic() + _TO_TIME)
        times = sites.times_of(heats)
        store.add(name, entries, [Verdict(self._stack, cut.key, cut.name, times)])
        plans.clear()
        self.races += 1
        return Evidence(times)


def _say(progress: str) -> None:
    print("tritonops", progress, file=sys.stderr, flush=True)


def _require_measurable(device: torch.device) -> None:
    if not search.can_measure(device):
        raise sites.UnmeasurableError("there is no GPU")
    if search.is_capturing(device):
        raise sites.UnmeasurableError("a CUDA graph is being captured")
    store.require_writable(target_of(device).name)
