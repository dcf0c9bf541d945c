"""Whether an implementation's results are right."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from tritonops._runtime.planning import Request
from tritonops._tuning.accuracy import Expected, poisoned, spoil

from .._results.records import Measurement

# A rival rounds after each of its steps, where tritonops rounds once. A wrong formula is off by far more than this.
ROUNDING_ALLOWANCE = 16


class Judge:
    """Holds one call's right results, for each implementation of it in turn."""

    def __init__(self, request: Request) -> None:
        self._request, self.expected = request, Expected(request)
        self.expected.require_checkable()

    def check(self, run: Callable[[], Any], rival: bool) -> Measurement:
        """`run` makes the call on the request's own tensors."""
        request = self._request
        given = {view.slot: request.tensors[view.slot] for view in request.results if view.slot in request.given}
        for tensor in given.values():  # or it would pass on what the one before it wrote
            spoil(tensor)
        with contextlib.nullcontext() if rival else poisoned():
            returned = run()
        found = given | dict(
            zip(request.returned, returned if isinstance(returned, tuple) else [returned], strict=True)
        )
        error, tolerance = accuracy = self.expected.check([found[view.slot] for view in request.results])
        measured = Measurement("ok", error=error if math.isfinite(error) else None, tolerance=tolerance)
        if not accuracy.ok:
            measured.status = "rounded" if rival and error <= ROUNDING_ALLOWANCE * tolerance else "wrong"
            measured.note = f"error {error:.2g} against float64, where the tolerance is {tolerance:g}"
        return measured
