"""How far a result lies from the float64 reference, as |got - want| / (1 + |want|)."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.quantized import E4M3, FLOAT4, Format, given_scale
from .._core.scopes import torchs_own
from .._reference.quantization import divisors, exact_scales, swizzled, unswizzled, widened
from .._runtime.planning import Arguments, Request, plans

TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5, torch.float64: 1e-7}
TF32_TOLERANCE = 8e-3  # tensor cores cut both factors of each product to 10 bits, without rounding

# Their results shrink as rows grow, until zeros would pass. So the 1 above becomes the largest result, within reason.
_SHRINKING = ("softmax", "normalize")
_LEAST_UNIT = 2.0**-10  # float16 has few digits left below this
_CHUNK = 1 << 26  # elements compared at once, which bounds the temporaries


class Accuracy(NamedTuple):
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


class Quantized(NamedTuple):
    """What a quantized result must stand for. Codes cannot be compared: the least error can move one a whole step."""

    y: Tensor
    format: Format
    scale: Tensor | None  # of the whole tensor

    @classmethod
    def of(cls, arguments: Arguments, values: Sequence[Tensor]) -> Quantized | None:
        """From a call's reference values. None for an op that does not quantize."""
        if "scales_out" not in arguments:
            return None
        codes = cls(values[0], Format.of(arguments), given_scale(arguments))
        return codes._replace(y=codes.y * divisors(codes.y, codes.format, codes._scales(values), codes.scale))

    @property
    def results(self) -> int:
        """How many it judges: the codes, and the scales unless they were given."""
        return 1 + (self.format.scales_dtype is not None)

    @torch.no_grad()
    def error(self, results: Sequence[Tensor]) -> float:
        """Of the scales, and of `q * scales` beyond half a step of its format."""
        q, y, format = widened(results[0]), self.y, self.format
        if q.shape != y.shape or results[0].dtype != format.dtype:
            return math.inf
        scales = self._scales(results)
        worst = 0.0 if scales is None else self._error_of_scales(scales, results[1])
        each = divisors(y, format, scales, self.scale)
        codes = (y / each).clamp(-format.top, format.top)
        if format.dtype == torch.int8:
            codes = codes.nan_to_num(0)
        elif format.dtype == FLOAT4:  # which has no NaN: the scale tells of one
            codes = torch.where(codes.isnan(), q, codes)
        half_step = _half_step(codes, format.dtype)
        nearest = torch.clamp(codes, q - half_step, q + half_step)
        return max(worst, error(torch.where(codes.isnan(), q, nearest) * each, codes * each))

    def _scales(self, results: Sequence[Tensor]) -> Tensor | None:
        """By row and block."""
        if self.format.scales_dtype is None:
            return None
        scales, (*rows, width) = results[1].double(), self.y.shape
        return unswizzled(scales, (*rows, self.format.blocks(width))) if self.format.swizzled else scales

    def _error_of_scales(self, scales: Tensor, stored: Tensor) -> float:
        exact = exact_scales(self.y, self.format, self.scale).double()
        if not torch.equal(scales.isfinite(), exact.isfinite()):
            return math.inf
        if self.format.swizzled and stored.view(torch.uint8)[swizzled(torch.ones_like(scales)) == 0].any():
            return math.inf
        if self.format.power_of_two and (scales.nan_to_num(1, 1).frexp().mantissa != 0.5).any():
            return math.inf
        least, most = exact, exact * (1 + self.format.power_of_two)
        if self.format.is_nvfp4:
            least, most = exact - _half_step(exact, E4M3), exact + _half_step(exact, E4M3)
        return error(scales / exact, torch.clamp(scales, least, most) / exact)


def _half_step(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Half the distance between the format's neighbouring values, around each of these."""
    if dtype == torch.int8:
        return torch.full_like(values, 0.5)
    tiny, eps = (1.0, 0.5) if dtype == FLOAT4 else (torch.finfo(dtype).tiny, torch.finfo(dtype).eps)
    return values.abs().clamp(min=tiny).log2().floor().exp2() * (eps / 2)


class Expected:
    """A request's right results, worked out once. Tensors that the call updates are left as they were."""

    def __init__(self, request: Request) -> None:
        self._updated = [request.tensors[name] for name in request.call.updates]
        self._before = [tensor.clone() for tensor in self._updated]
        self._tf32 = not request.is_empty and getattr(request.problem, "tf32", False)
        with torch.no_grad(), torch.autocast(request.device.type, enabled=False), torchs_own():
            values, views = request.call.reference(torch.float64), request.results
            self._quantized = Quantized.of(request.arguments, values)
            if self._quantized:  # which stands for the first one or two
                values, views = values[self._quantized.results :], views[self._quantized.results :]
                self._rounding = max(tolerance(request.given["input"].dtype), tolerance(torch.float32))
            # In the results' own layouts, so that each comparison reads both sides in order.
            wider = (replace(view, dtype=_wider(view.dtype)).empty(request.device) for view in views)
            self._wanted = [tensor.copy_(value) for tensor, value in zip(wider, values, strict=True)]
        self._unit = 1.0
        if request.op in _SHRINKING and not request.is_empty:
            self._unit = float(self._wanted[0].abs().max().nan_to_num(1).clamp(_LEAST_UNIT, 1))
        self._wanted += [tensor.clone() for tensor in self._updated]
        self.restore()

    def require_checkable(self) -> None:
        """With options such as a negative `eps`, a result that was never written would pass."""
        first = self._quantized.y if self._quantized else self._wanted[0]
        if first.numel() and first.isnan().all():
            raise ValueError("these arguments make every right value NaN, so no result can be checked")

    def check(self, results: Tensor | Sequence[Tensor]) -> Accuracy:
        """Of the result, or updated tensor, that is worst for its tolerance. Undoes the update, for the next run."""
        found = [*([results] if isinstance(results, Tensor) else results), *self._updated]
        each = []
        if self._quantized:
            each, found = [Accuracy(self._quantized.error(found), self._rounding)], found[self._quantized.results :]
        each += [
            Accuracy(error(got, want, self._unit), tolerance(got.dtype, self._tf32))
            for got, want in zip(found, self._wanted, strict=True)
        ]
        self.restore()
        return max(each, key=lambda one: (not one.ok, one.error / (one.tolerance or 1)))

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, before in zip(self._updated, self._before, strict=True):
            tensor.copy_(before)


def tolerance(dtype: torch.dtype, tf32: bool = False) -> float:
    """Integers must be exact."""
    return TF32_TOLERANCE if tf32 and dtype == torch.float32 else TOLERANCES.get(dtype, 0.0)


@torch.no_grad()
def error(got: Tensor, want: Tensor, unit: float = 1.0) -> float:
    """The largest over all elements. NaN and infinity equal themselves, and are infinitely far from all else."""
    if got.shape != want.shape:
        return math.inf
    if not got.numel():
        return 0.0
    if not got.is_floating_point():
        return math.inf if any(bool((a != b).any()) for a, b in _chunks(got, want)) else 0.0
    worst = float(torch.stack([_distance(a, b, unit).max() for a, b in _chunks(got, want)]).max())
    if math.isfinite(worst):
        return worst
    return max(
        float(_distance(a, b, unit).nan_to_num_(math.inf, math.inf).masked_fill_(_same_special(a, b), 0).max())
        for a, b in _chunks(got, want)
    )


def _distance(got: Tensor, want: Tensor, unit: float) -> Tensor:
    want = want.to(torch.promote_types(want.dtype, torch.float32))
    return (got - want).abs_().div_(want.abs().add_(unit))


def _same_special(got: Tensor, want: Tensor) -> Tensor:
    """Also where the right value is too large for the result's dtype."""
    return (got.isinf() & (got == want.to(got.dtype))) | (got.isnan() & want.isnan())


def _chunks(got: Tensor, want: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if got.numel() <= _CHUNK:
        yield got, want
        return
    outermost = max((d for d in range(got.dim()) if got.shape[d] > 1), key=got.stride)
    for halves in zip(got.chunk(2, outermost), want.chunk(2, outermost), strict=True):
        yield from _chunks(*halves)


def _wider(dtype: torch.dtype) -> torch.dtype:
    """Wide enough that rounding the reference to it does not count."""
    return dtype if not dtype.is_floating_point else torch.float32 if dtype.itemsize == 2 else torch.float64


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """New tensors start as NaN. Otherwise an unwritten result could pass on what an earlier call left in its memory."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    plans.clear()  # a plan keeps the allocator that it began with
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        plans.clear()


def spoil(tensor: Tensor) -> None:
    """Fills a destination with NaN, or where its dtype has none with a value that is as unlikely."""
    if tensor.dtype.itemsize == 1:
        tensor.view(torch.uint8).fill_(255)
    else:
        tensor.fill_(math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max // 3)
