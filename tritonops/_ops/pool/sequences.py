"""The pool that ends an embedding model."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..._core.geometry import View
from ..._core.schedule import Problem
from ..._integration.definition import Facts
from ..._integration.operator import operator
from ..._integration.schema import FLOATS, SPELLINGS, Spelling
from ..._kernels.pool.heuristics.sequences import SequencePooling
from ..._reference import sequences as reference
from ..._runtime.planning import Call, Views
from ..checks import contiguous, require_floats

Mode = str
# torch passes the fields of an op that writes, by name, to a function that has a `mode` of its own.
SPELLINGS["Mode"] = Spelling("a string", (str,), ("str pooling_{}",))

MODES = ("mean", "mean_sqrt_len", "weighted_mean", "max", "first", "last")
_MASKS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS)


@operator(Facts("pooling"))
def sequence_pool(
    input: Tensor, mode: Mode = "mean", *, mask: Tensor | None = None, offsets: Tensor | None = None,
    dimensions: int | None = None, normalize: bool = False, eps: float = 1e-12, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None, prompt_length: int | None = None,
) -> Call:  # fmt: skip
    """The "mean", "max", "first" or "last" of each sequence's tokens, as `[batch, dimensions or width]`.

    "mean_sqrt_len" divides their sum by the root of their number. "weighted_mean" weights each by its position, from 1.

    `input` is `[batch, tokens, width]`, where a token counts if `mask` is nonzero or missing. Or it is packed,
    `[tokens, width]`, and sequence `i` runs from `offsets[i]` to `offsets[i + 1]`. An empty sequence gives zeros.
    With a `prompt_length`, even of 0, positions start at the first token that counts, and that many are left out.
    `normalize` divides the first `dimensions` values by `max(their L2 norm, eps)`.
    """
    require_floats(input=input)
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    batch = _padded_batch(input, mask) if offsets is None else _packed_batch(input, mask, offsets)
    width = input.shape[-1] if dimensions is None else dimensions
    if dimensions is not None and not 0 < dimensions <= input.shape[-1]:
        raise ValueError(f"dimensions must be from 1 to input's width, {input.shape[-1]}, got {dimensions}")
    if prompt_length is not None and prompt_length < 0:
        raise ValueError(f"prompt_length must not be negative, got {prompt_length}")

    def lower(views: Views) -> Problem:
        x, mask = views["input"], views.get("mask")
        x = View(x.slot, x.dtype, (batch, x.shape[-2], width), (0, *x.strides)[-3:], x.misalignment)
        mask = replace(mask, dtype=torch.uint8) if mask and mask.dtype == torch.bool else mask
        tensors = x, mask, views.get("offsets"), views["result"]
        return SequencePooling(*tensors, mode, prompt_length, bool(normalize), eps)

    def compute(dtype: torch.dtype) -> list[Tensor]:
        x = input[..., :width].to(dtype)
        return [reference.sequence_pool(x, mode, mask, offsets, normalize, eps, prompt_length)]

    return Call([contiguous((batch, width), input.dtype)], lower, compute)


def _padded_batch(input: Tensor, mask: Tensor | None) -> int:
    if input.dim() != 3:
        shape = tuple(input.shape)
        raise RuntimeError(f"input must be [batch, tokens, width], or [tokens, width] with offsets, got shape {shape}")
    if mask is not None and tuple(mask.shape) != tuple(input.shape[:2]):
        raise RuntimeError(f"mask must have shape {tuple(input.shape[:2])}, got {tuple(mask.shape)}")
    if mask is not None and mask.dtype not in _MASKS:
        raise NotImplementedError(f"mask must hold bools, integers or floats of 16 bits or more, got {mask.dtype}")
    return input.shape[0]


def _packed_batch(input: Tensor, mask: Tensor | None, offsets: Tensor) -> int:
    if mask is not None:
        raise ValueError("mask is for padded input and offsets for packed input, but both were given")
    if input.dim() != 2:
        raise RuntimeError(f"with offsets, input must be [tokens, width], got shape {tuple(input.shape)}")
    if offsets.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"offsets must be int32 or int64, got {offsets.dtype}")
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise RuntimeError(f"offsets must have shape [batch + 1], got {tuple(offsets.shape)}")
    return offsets.shape[0] - 1
