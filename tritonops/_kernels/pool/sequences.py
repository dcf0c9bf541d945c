"""Pools each sequence of tokens to one vector, and can scale that to unit length.

A program takes some columns of some tokens of one sequence. It first finds which of those tokens count, and reads no
others. Where it has all the tokens, and all the columns if they are to be normalized, it finishes the result itself.
Otherwise it leaves a partial result, and a second launch merges those in a fixed order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.geometry import View, accumulator, cdiv, ceil_pow2, clamp
from ..._core.schedule import Config, Schedule
from ..._core.symbolic import common_factor, example, is_symbolic, known, larger, smaller
from ..common.axes import Constant, Number, constants, decode, index_type, number, stride_of
from ..common.epilogue import Real, normal_eps, triton_dtype, value_of
from ..common.ordering import admit_next, await_previous, issue_loads
from ..common.reductions import largest, reproducible_sum

LOADS = 8  # vectors that a thread has in flight
_SCANNED = 4  # elements of the mask that a thread looks at in one step
_MERGE_ELEMENTS = 64  # of a thread's registers, in the second launch
_MERGE_COLS = 4096  # that it holds at once


class Tensors(NamedTuple):
    x: View | None
    mask: View | None
    offsets: View | None
    y: View | None
    partials: View | None = None  # [batch, splits, pitch]
    weights: View | None = None  # [batch, splits]: of the tokens behind each partial result


class Strides(NamedTuple):
    x: tuple[Number, ...]  # by sequence, token and column
    mask: tuple[Number, ...]  # by sequence and token
    y: tuple[Number, ...]  # by sequence and column
    offsets: Number
    PITCH: Constant  # of the partial results


class Pool(NamedTuple):
    strides: Strides
    tokens: Number  # of each padded sequence, or of all packed ones
    prompt: Number | None  # tokens that are left out, from the first that counts
    splits: Number  # programs that share a sequence's tokens
    eps: Real
    each_chunk: tuple[Constant, ...]
    WIDTH: Constant
    MODE: Constant
    NORMALIZE: Constant
    ROWS: Constant  # of a tile: tokens, or partial results
    COLS: Constant
    UNROLL: Constant  # tiles of tokens that are loaded at once
    SCAN: Constant  # elements of the mask, likewise
    FILL: Constant  # stands for a token that does not count
    DTYPE: Constant
    INDEX: Constant
    WEIGHT: Constant  # an integer type, so that a sum of weights is exact
    BATCH_INVARIANT: Constant
    DEPENDENT: Constant


class Share(NamedTuple):
    """The tokens of a sequence that one program reads."""

    origin: tl.tensor  # the token at position 1
    start: tl.tensor  # the first that counts
    end: tl.tensor  # the one after the last
    count: tl.tensor
    weight: tl.tensor  # of them all: the sum of their positions for a weighted mean, otherwise their count


@triton.jit
def tritonops_pool_sequences(tensors: Tensors, pool: Pool) -> None:
    SPAN: tl.constexpr = pool.COLS * len(pool.each_chunk)
    BLOCKS: tl.constexpr = (pool.WIDTH + SPAN - 1) // SPAN
    part, splits = (tl.program_id(0) // BLOCKS).to(pool.INDEX), decode(pool.splits, pool.INDEX)
    sequence, first_col = part // splits, (tl.program_id(0) % BLOCKS).to(pool.INDEX) * SPAN
    cols = [first_col + k * pool.COLS + tl.arange(0, pool.COLS)[None, :] for k in pool.each_chunk]
    await_previous(pool.DEPENDENT)
    admit_next(pool.DEPENDENT & (tensors.partials is not None))

    origin, end = tl.full((), 0, pool.INDEX), decode(pool.tokens, pool.INDEX)
    if tensors.offsets is not None:
        stride = decode(pool.strides.offsets, pool.INDEX)
        low, high = tl.load(tensors.offsets + sequence * stride), tl.load(tensors.offsets + (sequence + 1) * stride)
        is_valid = (low >= 0) & (low <= high) & (high <= end)
        tl.device_assert(is_valid, "sequence_pool: offsets must not fall, nor lie outside the input")
        # Where asserts are compiled away, still nothing outside the input is read.
        origin, end = tl.where(is_valid, low, 0).to(pool.INDEX), tl.where(is_valid, high, 0).to(pool.INDEX)
    elif tensors.mask is not None and pool.prompt is not None:
        origin = _scan_mask(tensors, pool, sequence, origin, origin, end).start
    share = _find_tokens(tensors, pool, sequence, part % splits, origin, end)
    # Usually padding lies only at the ends, and the loop then needs no mask.
    if tensors.mask is not None and share.count < share.end - share.start:
        totals = _reduce_tokens(tensors, pool, sequence, share, cols, HAS_GAPS=True)
    else:
        totals = _reduce_tokens(tensors, pool, sequence, share, cols, HAS_GAPS=False)

    if tensors.partials is None:
        pooled = [_pooled(totals[k], share.weight, cols[k], pool) for k in pool.each_chunk]
        squares = tl.zeros((1, pool.COLS), pool.DTYPE)
        for k in tl.static_range(len(cols)):
            squares += pooled[k] * pooled[k]
        divisor = _divisor(squares, share.weight, pool)
        for k in tl.static_range(len(cols)):
            _store(tensors, pool, part, cols[k], pooled[k] / divisor)
    else:
        for k in tl.static_range(len(cols)):
            tl.store(tensors.partials + part * pool.strides.PITCH + cols[k], totals[k], cols[k] < pool.strides.PITCH)
        tl.store(tensors.weights + part, share.weight, first_col == 0)


@triton.jit
def tritonops_merge_sequences(tensors: Tensors, pool: Pool) -> None:
    """A program takes COLS columns, or all of them in turn if they are to be normalized."""
    BLOCKS: tl.constexpr = (pool.WIDTH + pool.COLS - 1) // pool.COLS
    PROGRAMS: tl.constexpr = 1 if pool.NORMALIZE else BLOCKS  # of one sequence
    sequence = (tl.program_id(0) // PROGRAMS).to(pool.INDEX)
    col = (tl.program_id(0) % PROGRAMS).to(pool.INDEX) * pool.COLS + tl.arange(0, pool.COLS)[None, :]
    await_previous(pool.DEPENDENT)

    pooled, weight = _merged(tensors, pool, sequence, col)
    squares = pooled * pooled
    for block in range(1, BLOCKS // PROGRAMS):
        others, _ = _merged(tensors, pool, sequence, col + block * pool.COLS)
        squares += others * others
    divisor = _divisor(squares, weight, pool)
    _store(tensors, pool, sequence, col, pooled / divisor)
    for block in range(1, BLOCKS // PROGRAMS):
        others, _ = _merged(tensors, pool, sequence, col + block * pool.COLS)
        _store(tensors, pool, sequence, col + block * pool.COLS, others / divisor)


@triton.jit
def _counts(tensors: Tensors, pool: Pool, sequence: tl.tensor, token: tl.tensor, asked: tl.tensor) -> tl.tensor:
    """Whether each token counts. One that is not `asked` about is taken to."""
    by_sequence, by_token = [decode(stride, pool.INDEX) for stride in pool.strides.mask]
    value = tl.load(tensors.mask + sequence * by_sequence + token * by_token, asked, other=1)
    return (value.to(tl.float32) if value.dtype == tl.bfloat16 else value) != 0


@triton.jit
def _scan_mask(
    tensors: Tensors, pool: Pool, sequence: tl.tensor, origin: tl.tensor, start: tl.tensor, end: tl.tensor
) -> Share:
    """The tokens that count between `start` and `end`."""
    first, last = tl.zeros((pool.SCAN,), pool.INDEX) + end, tl.zeros((pool.SCAN,), pool.INDEX) + start
    seen, positions = tl.zeros((pool.SCAN,), pool.INDEX), tl.zeros((pool.SCAN,), pool.WEIGHT)
    for step in range(start, end, pool.SCAN):
        token = step + tl.arange(0, pool.SCAN)
        counts = (token < end) & _counts(tensors, pool, sequence, token, token < end)
        first, last = tl.where(counts, tl.minimum(first, token), first), tl.where(counts, token + 1, last)
        seen += counts.to(pool.INDEX)
        positions += tl.where(counts, token - origin + 1, 0)
    count, start, end = tl.sum(seen), tl.min(first), tl.max(last)
    return Share(origin, start, end, count, tl.sum(positions) if pool.MODE == "weighted_mean" else count)


@triton.jit
def _find_tokens(
    tensors: Tensors, pool: Pool, sequence: tl.tensor, split: tl.tensor, origin: tl.tensor, end: tl.tensor
) -> Share:
    """One program's share of the sequence that runs from `origin` to `end`."""
    start = origin if pool.prompt is None else tl.minimum(origin + decode(pool.prompt, pool.INDEX), end)
    length = tl.cdiv(end - start, decode(pool.splits, pool.INDEX))
    start = tl.minimum(start + split * length, end)
    end = tl.minimum(start + length, end)
    count, weight = end - start, end - start
    if tensors.mask is not None:
        _, start, end, count, weight = _scan_mask(tensors, pool, sequence, origin, start, end)
    elif pool.MODE == "weighted_mean":
        weight = count.to(pool.WEIGHT) * ((start - origin).to(pool.WEIGHT) + end - origin + 1) // 2
    if pool.MODE == "first":
        end, count = tl.minimum(end, start + 1), tl.minimum(count, 1)
    elif pool.MODE == "last":
        start, count = tl.maximum(start, end - 1), tl.minimum(count, 1)
    return Share(origin, start, end, count, weight)


@triton.jit
def _reduce_tokens(
    tensors: Tensors, pool: Pool, sequence: tl.tensor, share: Share, cols: tl.tuple, HAS_GAPS: tl.constexpr
) -> tl.tuple:
    """The sum or the maximum of the tokens that count, for each tile of columns."""
    by_sequence, by_token, by_col = [decode(stride, pool.INDEX) for stride in pool.strides.x]
    totals = [tl.full((pool.ROWS, pool.COLS), pool.FILL, pool.DTYPE) for _ in pool.each_chunk]
    # In a loop that starts at a reduction's result, Triton forgets all alignment and loads an element at a time.
    for done in range(0, share.end - share.start, pool.ROWS * pool.UNROLL):
        step, loaded = share.start + done, ()
        for i in tl.static_range(pool.UNROLL):
            token = step + i * pool.ROWS + tl.arange(0, pool.ROWS)[:, None]
            counts = token < share.end
            if HAS_GAPS:
                counts &= _counts(tensors, pool, sequence, token, counts)
            row = tensors.x + sequence * by_sequence + token * by_token
            loaded += ([tl.load(row + col * by_col, counts & (col < pool.WIDTH), pool.FILL) for col in cols],)
        issue_loads()
        for i in tl.static_range(pool.UNROLL):
            values = [value.to(pool.DTYPE) for value in loaded[i]]
            if pool.MODE == "weighted_mean":
                position = step - share.origin + 1 + i * pool.ROWS + tl.arange(0, pool.ROWS)[:, None]
                values = [value * position.to(pool.DTYPE) for value in values]
            totals = [_combine(totals[k], values[k], pool) for k in pool.each_chunk]
    return [_fold_rows(total, pool) for total in totals]


@triton.jit
def _merged(tensors: Tensors, pool: Pool, sequence: tl.tensor, col: tl.tensor) -> tl.tuple:
    """A sequence's pooled columns, from its partial results, and the weight of its tokens."""
    splits = decode(pool.splits, pool.INDEX)
    totals, weights = tl.full((pool.ROWS, pool.COLS), pool.FILL, pool.DTYPE), tl.zeros((pool.ROWS, 1), pool.WEIGHT)
    for first in range(0, splits, pool.ROWS):
        split = first + tl.arange(0, pool.ROWS)[:, None]
        part, exists = sequence * splits + split, split < splits
        pointers = tensors.partials + part * pool.strides.PITCH + col
        values = tl.load(pointers, exists & (col < pool.strides.PITCH), pool.FILL)
        weights += tl.load(tensors.weights + part, exists, 0)
        totals = _combine(totals, values, pool)
    weight = tl.sum(weights)
    return _pooled(_fold_rows(totals, pool), weight, col, pool), weight


@triton.jit
def _combine(total: tl.tensor, value: tl.tensor, pool: Pool) -> tl.tensor:
    return tl.maximum(total, value, propagate_nan=tl.PropagateNan.ALL) if pool.MODE == "max" else total + value


@triton.jit
def _sum(x: tl.tensor, AXIS: tl.constexpr, pool: Pool) -> tl.tensor:
    return reproducible_sum(x, AXIS) if pool.BATCH_INVARIANT else tl.sum(x, AXIS, keep_dims=True)


@triton.jit
def _fold_rows(totals: tl.tensor, pool: Pool) -> tl.tensor:
    if pool.ROWS == 1:
        total = totals
    elif pool.MODE == "max":
        total = largest(totals, 0)
    else:
        total = _sum(totals, 0, pool)
    return total


@triton.jit
def _pooled(total: tl.tensor, weight: tl.tensor, col: tl.tensor, pool: Pool) -> tl.tensor:
    """0 for an empty sequence, and past the last column."""
    if pool.MODE == "mean" or pool.MODE == "weighted_mean":
        total /= weight.to(pool.DTYPE)
    elif pool.MODE == "mean_sqrt_len":
        total /= tl.sqrt(weight.to(pool.DTYPE))
    return tl.where((weight > 0) & (col < pool.WIDTH), total, 0.0)


@triton.jit
def _divisor(squares: tl.tensor, weight: tl.tensor, pool: Pool) -> tl.tensor:
    divisor = 1.0
    if pool.NORMALIZE:
        norm, eps = tl.sqrt(_sum(squares, 1, pool)), value_of(pool.eps, pool.DTYPE)
        divisor = tl.where(weight > 0, tl.where(norm < eps, eps, norm), 1.0)
    return divisor


@triton.jit
def _store(tensors: Tensors, pool: Pool, sequence: tl.tensor, col: tl.tensor, value: tl.tensor) -> None:
    by_sequence, by_col = [decode(stride, pool.INDEX) for stride in pool.strides.y]
    tl.store(tensors.y + sequence * by_sequence + col * by_col, value, col < pool.WIDTH)


@dataclass(frozen=True)
class Sequences:
    """`x` is `[batch, tokens, width]`. If it is packed, its stride by sequence is 0, and `offsets` are given."""

    x: View
    mask: View | None
    offsets: View | None
    y: View
    mode: str
    prompt: int | None
    normalize: bool
    eps: float

    @property
    def width(self) -> int:
        return int(self.y.shape[1])

    @property
    def length(self) -> int:
        """The tokens that a sequence is expected to read. The host never sees the mask or the offsets."""
        batch, tokens = map(example, self.x.shape[:2])
        return 1 if self.mode in ("first", "last") else max(1, cdiv(tokens, batch) if self.offsets else tokens)

    def build(self, config: Config, schedule: Schedule) -> None:
        """The knob `waves` is the programs for each multiprocessor to split sequences for; with 0, none is split."""
        batch, target, warps, chunks = self.y.shape[0], schedule.target, config["warps"], config["chunks"]
        rows, unroll = max(1, 32 * warps * self.x.vector // config["cols"]), cdiv(LOADS, chunks)
        if self.mode in ("first", "last"):
            rows = unroll = 1
        blocks = cdiv(self.width, config["cols"] * chunks)
        wanted = config["waves"] * target.multiprocessors // larger(1, batch * blocks)
        most = clamp(example(wanted), 1, cdiv(self.length, rows * unroll))
        splits = larger(1, smaller(wanted, most)) if most > 1 else 1  # fewer for a larger batch than the example's
        pool = self._pool(schedule, splits, rows, config["cols"], chunks, unroll, warps)
        tensors = Tensors(self.x, self.mask, self.offsets, self.y)
        options: dict[str, Any] = {"warps": warps, "dependent": True, "asserts": self.offsets is not None}
        if most == 1 and (blocks == 1 or not self.normalize):
            return schedule.launch(tritonops_pool_sequences, batch * blocks, tensors, pool, **options)
        partials = schedule.allocate((batch, splits, self._pitch), self._compute)
        weights = schedule.allocate((batch, splits), torch.int64 if pool.WEIGHT.value == tl.int64 else torch.int32)
        first = tensors._replace(y=None, partials=partials, weights=weights)
        schedule.launch(tritonops_pool_sequences, batch * splits * blocks, first, pool, **options)

        # Narrow programs merge sooner. To normalize, one has to take all the columns, and so gets many warps.
        cols = min(ceil_pow2(self.width), _MERGE_COLS if self.normalize else 64)
        warps = clamp(cols * ceil_pow2(most) // (32 * 8), 1, 16)
        rows = clamp(32 * warps * _MERGE_ELEMENTS // cols, 1, ceil_pow2(most))
        programs = batch * (1 if self.normalize else cdiv(self.width, cols))
        pool = self._pool(schedule, splits, rows, cols, 1, 1, warps)
        second = Tensors(None, None, None, self.y, partials, weights)
        return schedule.launch(tritonops_merge_sequences, programs, second, pool, warps=warps, dependent=True)

    @property
    def _compute(self) -> torch.dtype:
        return accumulator(self.x.dtype, self.y.dtype)

    @property
    def _pitch(self) -> int:
        """Of the partial results: whole vectors of the input."""
        return cdiv(self.width, self.x.vector) * self.x.vector

    def _pool(
        self, schedule: Schedule, splits: int, rows: int, cols: int, chunks: int, unroll: int, warps: int
    ) -> Pool:
        def strides(view: View | None) -> tuple[Number, ...]:
            if view is None:
                return ()
            is_wide = not (view is self.mask and is_symbolic(*view.strides))  # too small for a variant
            unit = common_factor(self.x.vector, *(n for n in view.strides if not known(n == 1))) if is_wide else 1
            return tuple(stride_of(n, unit) for n in view.strides)

        offsets = stride_of(self.offsets.strides[0] if self.offsets else 1, 1)
        views = [view for view in (self.x, self.mask, self.offsets, self.y) if view]
        spans = [View("", view.dtype, (view.span,), (1,)) for view in views]  # a packed input's elements repeat
        index = index_type(spans, self.x.shape[1] + (self.prompt or 0), self.y.shape[0] * splits * self._pitch)
        return Pool(
            strides=Strides(strides(self.x), strides(self.mask), strides(self.y), offsets, tl.constexpr(self._pitch)),
            tokens=number(self.x.shape[1]),
            prompt=None if self.prompt is None else number(self.prompt),
            splits=number(splits, fixed=known(splits == 1)),
            eps=normal_eps(self.eps, self._compute),
            each_chunk=tuple(map(tl.constexpr, range(chunks))),
            **constants(WIDTH=self.width, MODE=self.mode, NORMALIZE=self.normalize),
            **constants(ROWS=rows, COLS=cols, UNROLL=unroll),
            **constants(SCAN=32 * warps * _SCANNED, FILL=-torch.inf if self.mode == "max" else 0.0),
            DTYPE=tl.constexpr(triton_dtype(self._compute)),
            INDEX=index,
            WEIGHT=tl.constexpr(tl.int64) if self.mode == "weighted_mean" else index,
            **constants(BATCH_INVARIANT=schedule.target.batch_invariant, DEPENDENT=schedule.target.dependent_launch),
        )
