"""The steps around a product, which the dense and the depthwise kernel share: prologue, batch norm and statistics."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.fused import Activation
from ..._core.geometry import View, cdiv
from ..._core.schedule import Schedule
from ..._core.symbolic import known
from ..common.affine import affine
from ..common.axes import Constant, Number, Step, constants, decode, number, offset
from ..common.epilogue import Activate, Real, activate, real, triton_dtype
from ..common.ordering import await_previous
from ..common.space import Dim

# Operands with one value for each channel, or for each sample and channel.
PROLOGUE = ("pre_bias", "pre_mean", "pre_var", "pre_mul", "pre_add")
NORM = ("norm_mean", "norm_var", "norm_weight", "norm_bias")
BY_CHANNEL = ("bias", "statistics", *NORM, *PROLOGUE)

_MERGED_PARTS, _MERGED_SUMS = tl.constexpr(32), tl.constexpr(32)  # the merge's tile


class Operands(NamedTuple):
    """The kernels' tensors, and likewise their addresses."""

    x: Any = None
    weight: Any = None
    bias: Any = None
    post_add: Any = None
    y: Any = None
    partial: Any = None  # of a split product: [splits, batch, rows, cols], dense
    pre_bias: Any = None
    pre_mean: Any = None
    pre_var: Any = None
    pre_mul: Any = None
    pre_add: Any = None
    norm_mean: Any = None
    norm_var: Any = None
    norm_weight: Any = None
    norm_bias: Any = None
    statistics: Any = None  # [samples, channels], dense
    sums: Any = None  # [parts, samples, channels], dense, where several programs share a sample's pixels


class ByChannel(NamedTuple):
    """The address of an operand that is the same at every pixel."""

    batch: tuple[Step, ...]
    channels: tuple[Step, ...]


class Channels(NamedTuple):
    """Where a tile reads such operands."""

    batch: tl.tensor
    channel: tl.tensor
    mask: tl.tensor


class FusionArgs(NamedTuple):
    """`Fusions` as kernels take them."""

    pre_activation: Activate
    activation: Activate
    pre_eps: Real | None
    norm_eps: Real | None
    pixels: Number  # of a sample
    statistics: Number  # how many there are
    PROLOGUE: Constant
    STATISTIC: Constant
    DTYPE: Constant


@dataclass(frozen=True)
class Fusions:
    """What the steps need beside their tensors."""

    pre_activation: Activation = None
    activation: Activation = None
    pre_eps: float = 0.0
    norm_eps: float = 0.0
    statistic: str = "mean"  # or "norm", over each sample's pixels

    def has_prologue(self, roles: Collection[str]) -> bool:
        return self.pre_activation is not None or any(role in roles for role in PROLOGUE)

    def argument(self, views: Mapping[str, View], compute: torch.dtype) -> FusionArgs:
        count = views["statistics"].span if "statistics" in views else 0
        return FusionArgs(
            pre_activation=Activate.of(self.pre_activation, compute),
            activation=Activate.of(self.activation, compute),
            pre_eps=real(self.pre_eps if "pre_var" in views else None, compute),
            norm_eps=real(self.norm_eps if "norm_var" in views else None, compute),
            pixels=number(views["y"].numel // count if "statistics" in views else 0),
            statistics=number(count),
            **constants(PROLOGUE=self.has_prologue(views), STATISTIC=self.statistic, DTYPE=triton_dtype(compute)),
        )


def parts_samples(dim: Dim) -> bool:
    """Whether a tile must not reach across this dim of the rows, since it has one prologue and one sum a channel."""
    return any(not known(dim.strides.get(role, 0) == 0) for role in (*PROLOGUE, "statistics"))


@triton.jit
def load_by_channel(pointer: tl.tensor, address: ByChannel, at: Channels, fusions: FusionArgs) -> tl.tensor:
    value = tl.zeros((), fusions.DTYPE)  # a scalar stands for a missing operand: Triton 3.6 cannot return None
    if pointer is not None:
        place = offset(at.batch, address.batch) + offset(at.channel, address.channels)
        value = tl.load(pointer + place, at.mask).to(fusions.DTYPE)
    return value


@triton.jit
def load_prologue(tensors: Operands, addresses: Operands, at: Channels, fusions: FusionArgs) -> tl.tuple:
    return (
        load_by_channel(tensors.pre_bias, addresses.pre_bias, at, fusions),
        load_by_channel(tensors.pre_mean, addresses.pre_mean, at, fusions),
        load_by_channel(tensors.pre_var, addresses.pre_var, at, fusions),
        load_by_channel(tensors.pre_mul, addresses.pre_mul, at, fusions),
        load_by_channel(tensors.pre_add, addresses.pre_add, at, fusions),
    )


@triton.jit
def prologue(x: tl.tensor, loaded: tl.tuple, fusions: FusionArgs) -> tl.tensor:
    return activate(affine(x.to(fusions.DTYPE), *loaded, fusions.pre_eps), fusions.pre_activation)


@triton.jit
def load_norm(tensors: Operands, addresses: Operands, at: Channels, fusions: FusionArgs) -> tl.tuple:
    """The operands of `affine`, which has no use for its first bias here."""
    return (
        tl.zeros((), fusions.DTYPE),
        load_by_channel(tensors.norm_mean, addresses.norm_mean, at, fusions),
        load_by_channel(tensors.norm_var, addresses.norm_var, at, fusions),
        load_by_channel(tensors.norm_weight, addresses.norm_weight, at, fusions),
        load_by_channel(tensors.norm_bias, addresses.norm_bias, at, fusions),
    )


@triton.jit
def measure(y: tl.tensor, mask: tl.tensor, fusions: FusionArgs) -> tl.tensor:
    """What each element adds to its statistic."""
    y = tl.where(mask, y, 0.0)
    return y * y if fusions.STATISTIC == "norm" else y


@triton.jit
def store_sums(
    total: tl.tensor, part: tl.tensor, at: Channels, tensors: Operands, address: ByChannel, fusions: FusionArgs
) -> None:
    """Of one part of a sample's pixels. If that is all of them, these are the statistics."""
    place = offset(at.batch, address.batch) + offset(at.channel, address.channels)
    if tensors.sums is None:
        tl.store(tensors.statistics + place, _conclude(total, fusions), at.mask)
    else:
        tl.store(tensors.sums + part * decode(fusions.statistics, part.dtype) + place, total, at.mask)


@triton.jit
def _conclude(total: tl.tensor, fusions: FusionArgs) -> tl.tensor:
    return tl.sqrt(total) if fusions.STATISTIC == "norm" else total / decode(fusions.pixels, tl.int64).to(total.dtype)


@triton.jit
def tritonops_merge_sums(tensors: Operands, fusions: FusionArgs, parts: Number, DEPENDENT: tl.constexpr) -> None:
    """Adds up the parts of each statistic in a fixed order."""
    count, length = decode(fusions.statistics, tl.int64), decode(parts, tl.int32)
    index = tl.program_id(0).to(tl.int64) * _MERGED_SUMS + tl.arange(0, _MERGED_SUMS)
    total = tl.zeros((_MERGED_PARTS, _MERGED_SUMS), fusions.DTYPE)
    await_previous(DEPENDENT)
    for first in range(0, length, _MERGED_PARTS):
        part = first + tl.arange(0, _MERGED_PARTS)[:, None]
        total += tl.load(tensors.sums + part * count + index, (part < length) & (index < count), other=0.0)
    tl.store(tensors.statistics + index, _conclude(tl.sum(total, 0), fusions), index < count)


def allocate_sums(views: Mapping[str, View], parts: int, compute: torch.dtype, schedule: Schedule) -> View | None:
    """None where a launch needs none."""
    if "statistics" not in views or known(parts == 1):
        return None
    return schedule.allocate((parts, views["statistics"].span), compute)


def merge_sums(tensors: Operands, fusions: FusionArgs, schedule: Schedule) -> None:
    if tensors.sums is not None:
        parts, count = tensors.sums.shape
        schedule.launch(
            tritonops_merge_sums, cdiv(count, _MERGED_SUMS.value),
            Operands(statistics=tensors.statistics, sums=tensors.sums), fusions, number(parts),
            tl.constexpr(schedule.target.dependent_launch), warps=2, dependent=True,
        )  # fmt: skip
