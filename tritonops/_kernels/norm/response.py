"""Global response normalization: per-channel energies, a gain from their mean, and `apply`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._core.activation import Activation
from ..._core.geometry import View, cdiv, ceil_pow2, clamp
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.dependent import admit_next, await_previous
from ..common.epilogue import real, value_of
from ..common.space import Space
from . import apply, moments
from .formula import Formula
from .reduction import Reduction, cut_of, split_of

_TILE = 8192


class GainTensors(NamedTuple):
    energy: Any
    weight: Any
    gain: Any


@triton.jit
def _magnitudes(
    energy: tl.tensor, channel: tl.tensor, parts: tl.tensor, CHANNELS: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    part = tl.arange(0, PARTS)[None, :]
    mask = (channel[:, None] < CHANNELS) & (part < parts)
    return tl.sqrt(tl.sum(tl.load(energy + channel[:, None] * parts + part, mask, 0), 1))


@triton.jit
def tritonops_response_gain(
    tensors: GainTensors, parts: tl.tensor, weight_stride: tl.tensor, eps: tl.tensor, CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr, PARTS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """One sample's `1 + weight * g / (mean(g) + eps)`, where `g` is each channel's L2 norm."""
    admit_next(DEPENDENT)
    await_previous(DEPENDENT)
    first = tl.program_id(0).to(tl.int64) * CHANNELS
    energy, lane = tensors.energy + first * parts, tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0, tensors.gain.dtype.element_ty)
    for start in range(0, CHANNELS, BLOCK):
        total += _magnitudes(energy, start + lane, parts, CHANNELS, PARTS)
    scale = 1.0 / (tl.sum(total) / CHANNELS + value_of(eps, total.dtype))
    for start in range(0, CHANNELS, BLOCK):
        channel = start + lane
        response = (total if BLOCK >= CHANNELS else _magnitudes(energy, channel, parts, CHANNELS, PARTS)) * scale
        if tensors.weight is not None:
            response *= tl.load(tensors.weight + channel.to(tl.int64) * weight_stride, channel < CHANNELS).to(
                response.dtype
            )
        tl.store(tensors.gain + first + channel, 1.0 + response, channel < CHANNELS)


@dataclass(frozen=True)
class GlobalResponse:
    """`space` reduces over positions, and has x, y, the biases and, as weight, a [samples, channels] stand-in."""

    space: Space
    weight: View | None
    eps: float
    pre_activation: Activation
    tuning_sizes: Sizes

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    def heuristic(self, target: Target) -> Config:
        return self._passes().split_heuristic(target).but(fuse=0)

    def candidates(self, target: Target) -> Iterator[Config]:
        return (config.but(fuse=0) for config in self._passes().split_candidates(target))

    def _passes(self) -> Reduction:
        formula = Formula("square", "sum", "none", pre_activation=self.pre_activation)
        return Reduction(self.space, formula, self.tuning_sizes)

    def build(self, config: Config, schedule: Schedule) -> None:
        space, formula = self.space, self._passes().formula
        samples, channels = space.views["weight"].shape[:2]
        compute = formula.compute_dtype(space)
        numbering = [dim.strides["weight"] for dim in space.dims]
        partials = moments.launch_partials(space, formula, split_of(config), schedule, numbering)
        gain = schedule.allocate((samples, channels), compute)
        parts = ceil_pow2(partials.count)
        block = min(ceil_pow2(channels), cdiv(_TILE, parts))
        constants = map(tl.constexpr, (channels, block, parts, schedule.target.dependent_launch))
        schedule.launch(
            tritonops_response_gain,
            samples,
            GainTensors(partials.space.views["partial_spread"], self.weight, gain),
            partials.count,
            self.weight.strides[0] if self.weight else None,
            real(self.eps, compute),
            *constants,
            warps=clamp(block * parts // 256, 1, 16),
            dependent=True,
        )
        schedule.reread_bytes = space.views["x"].nbytes
        apply.launch(replace(space, views={**space.views, "weight": gain}), formula, cut_of(config), schedule)
