"""Confirms, once for each new signature of a call, that a module's own `forward` computes its formula there.

The probe saw a few small CPU tensors, but a forward can branch on a dtype, a device, a layout, a size or its eps. So it
is recorded on fake tensors that are like the call's in all of those. The recording has no branch left, and is compared
with the formula in float64. It also tells the dtype and the layout that the result must have.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.dispatch import runs_at_trace_time
from ..._compat.graphs import FakeTensorMode
from ..._core.bounded import remember
from ..._integration.schema import FLOATS
from ..._ops.checks import holds
from ..formulas import Formula, random_tensor
from ..layouts import dense_order
from .premises import OfThisProcess, Premises, Unverified
from .recording import Recording
from .signature import Fields, Modes, Operand, Signature, described
from .sizes import FreeDims
from .standins import TAIL, StandIn, apply_tail

MAX_CHANNELS = 65536  # the inputs that a forward is tried on are some hundred times as large
_SIGNATURES = 256  # that are remembered for all modules that are alike
_TOLERANCE = 1e-9  # of the largest value: float64 rounding, with room for a long sum
_LARGE = 1e6  # a scale at which a term shows that is too small to notice near 1


class Verdict(NamedTuple):
    refusal: str | None = None  # why PyTorch has to take the call; then the rest means nothing
    dtype: torch.dtype = torch.float32  # of the result
    order: tuple[int, ...] = ()  # of the result's dims in memory, outermost first
    narrows_inputs: bool = False  # the forward rounds float64 inputs to float32 before anything else


_BY_SIZE = Verdict("its forward computes with a size of its input that is dynamic in this graph")


class Confirmer(OfThisProcess):
    """Holds for every module of which `premises` are true. It keeps no module or tensor alive."""

    def __init__(self, cls: type[nn.Module], formula: Formula, premises: Premises, tail: bool) -> None:
        self._formula, self._tail = formula, tail
        self._settings, self._shapes = dict(premises.settings), premises.shapes
        self._stand_in = StandIn(cls, dict(premises.methods), _refuse_attribute)
        self._verdicts: dict[Hashable, Verdict] = {}

    @runs_at_trace_time
    def verdict(self, inputs: Sequence[Fields], tensors: Sequence[Fields], eps: float, training: bool) -> Verdict:
        """`tensors` are the module's, in the order of the premises' shapes."""
        own = [(name, Operand(shape, *each[1:])) for (name, shape), each in zip(self._shapes, tensors, strict=True)]
        signature = Signature(tuple(Operand(*each) for each in inputs), tuple(own), eps, training)
        # Most forwards never read their batch or length, and are confirmed for all of those at once.
        verdict = self._cached(self._at_any_size(signature))
        return self._cached(signature) if verdict is _BY_SIZE else verdict

    def _at_any_size(self, signature: Signature) -> Signature:
        sizes = signature.inputs[0].sizes
        fixed = self._fixed(sizes)
        unknown = tuple(fixed.get(d) for d in range(len(sizes)))
        return signature._replace(inputs=tuple(each._replace(sizes=unknown) for each in signature.inputs))

    def _fixed(self, sizes: Sequence[int | None]) -> dict[int, int]:
        """The channels, and each dim of size 1, which broadcasts and squeezes as no other does."""
        axis = self._formula.axis % len(sizes)
        return {d: n for d, n in enumerate(sizes) if n is not None and (n == 1 or (d == axis and n <= MAX_CHANNELS))}

    def _cached(self, signature: Signature) -> Verdict:
        modes = Modes.current()
        verdict = self._verdicts.get((signature, modes))
        if verdict is None:
            verdict = _in_new_thread(lambda: self._judge(signature, modes))
            remember(self._verdicts, (signature, modes), verdict, _SIGNATURES)
        return verdict

    def _judge(self, signature: Signature, modes: Modes) -> Verdict:
        modes.enter()
        sizes = signature.inputs[0].sizes
        dims = FreeDims(sizes, self._fixed(sizes))
        try:
            verdict = self._confirm(signature, dims)
        except Unverified as reason:
            verdict = Verdict(str(reason))
        return _BY_SIZE if dims.missed_a_size else verdict

    def _confirm(self, signature: Signature, dims: FreeDims) -> Verdict:
        with FakeTensorMode():
            inputs = [each.empty(dims.shape) for each in signature.inputs]
            tensors = {name: each.empty(each.sizes) for name, each in signature.tensors}  # type: ignore[arg-type]
            recording = Recording([*inputs, *tensors.values()], dims, self._formula.further_calls)
            y = self._record(recording, self._state(signature, tensors), inputs)
            if not isinstance(y, Tensor) or y.shape != dims.shape or y.device != inputs[0].device:
                raise Unverified("its result has another shape or device than this input")
            result, order = Operand(*described(y, traced=False)), dense_order(y)
        if result.dtype not in FLOATS or set(result.spacing) != {1}:
            raise Unverified("its result is not a dense floating-point tensor for this input")
        narrows_inputs = _narrows_inputs(recording, inputs, result.dtype)
        for scale in (1.0, self._formula.scale_near_eps(signature.eps, self._channels(dims)), _LARGE):
            if not self._agrees(recording, y, signature, [dims.sample(n) for n in dims.shape], scale):
                raise Unverified("its forward computes something else for this input than when it was patched")
        return Verdict(None, result.dtype, order or result.order, narrows_inputs)

    def _channels(self, dims: FreeDims) -> int:
        return dims.sample(dims.shape[self._formula.axis])

    def _state(self, signature: Signature, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        state = {**self._settings, **tensors, "training": signature.training, **(TAIL if self._tail else {})}
        return state | ({self._formula.eps: signature.eps} if isinstance(self._formula.eps, str) else {})

    def _record(self, recording: Recording, state: Mapping[str, Any], inputs: Sequence[Tensor]) -> Any:
        try:
            with recording:
                y = self._stand_in.run(state, *inputs)
        except Unverified:
            raise
        except Exception:  # other people's code. If the real call fails too, PyTorch raises the real error.
            raise Unverified("its forward fails on a stand-in") from None
        if recording.refusal:
            raise Unverified(recording.refusal)
        return y

    def _agrees(self, recording: Recording, y: Tensor, signature: Signature, shape: list[int], scale: float) -> bool:
        generator = torch.Generator().manual_seed(0)
        x, *gates = [torch.randn(shape, generator=generator, dtype=torch.float64) for _ in signature.inputs]
        inputs = [(x + 0.5) * scale, *(2 * gate for gate in gates)]
        tensors = {
            name: random_tensor(name, each.sizes, scale, generator)  # type: ignore[arg-type]
            for name, each in signature.tensors
        }
        try:
            ours = self._formula.reference(self._state(signature, tensors), inputs)
            theirs = recording.replay([*inputs, *tensors.values()], y)
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False
        ours = apply_tail(ours) if self._tail else ours
        return theirs.shape == ours.shape and bool((theirs - ours).abs().max() <= _TOLERANCE * ours.abs().max())


def _in_new_thread(judge: Callable[[], Verdict]) -> Verdict:
    """Tracers, torch's modes and our observers all belong to a thread, so a new one is free of the caller's.

    An executor would refuse the work once the main thread has ended, though a server's other threads go on.
    """
    verdict: Future[Verdict] = Future()

    def work() -> None:
        try:
            verdict.set_result(judge())
        except BaseException as error:
            verdict.set_exception(error)

    threading.Thread(target=work, name="tritonops-confirm").start()
    return verdict.result()


def _refuse_attribute(name: str) -> Any:
    raise Unverified(f"its forward reads {name} for this input, which it did not when it was patched")


def _narrows_inputs(recording: Recording, inputs: Sequence[Tensor], result: torch.dtype) -> bool:
    """Raises `Unverified` for a cast that the op cannot leave out: one narrower than both the input and the result.

    The exception is `x.float()` of a float64 input, with which most norms begin. That cast is made before the op.
    """
    narrow = {dtype for dtype in recording.roundings if not holds(dtype, inputs[0].dtype) and not holds(dtype, result)}
    if narrow == {torch.float32} and not recording.used_uncast.intersection(inputs):
        return True
    if narrow:
        raise Unverified(f"its forward rounds to {min(map(str, narrow))}, which is narrower than its input and result")
    return False
