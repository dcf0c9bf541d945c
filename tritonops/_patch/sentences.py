"""Stands in for sentence-transformers' `Pooling`, which takes a dict of features and adds the embedding to it."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._ops.forwards import Find
from .formulas import reference_of
from .proof.premises import Premises, Unverified

_MODES = {
    "cls": "first", "max": "max", "mean": "mean", "mean_sqrt_len_tokens": "mean_sqrt_len",
    "weightedmean": "weighted_mean", "lasttoken": "last",
}  # fmt: skip
_PACKED = "cu_seq_lens_q"  # the feature by which an encoder says that its tokens have no padding


@dataclass(frozen=True)
class Sentences:
    """A recipe. It reads the module's modes at each call."""

    op: ClassVar[str] = "sequence_pool"
    keep_channels_last: ClassVar[bool] = False
    premises: Premises | None

    def describe(self, module: nn.Module) -> str:
        return f"{self.op} by {' and '.join(_MODES[mode] for mode in _modes(module))}"

    def obstacle(self, module: nn.Module, features: Mapping[str, Any]) -> str | None:
        mask = _mask(features)
        if not all(mode in _MODES for mode in _modes(module)):
            return "it has a mode that the op lacks"
        if "token_weights_sum" in features or (mask is not None and mask.is_floating_point()):
            return "its tokens may have weights"
        return None

    def run(self, find: Find, module: Any, features: dict[str, Any], /, **unused: Any) -> dict[str, Any]:
        prompt = 0 if module.include_prompt else features.get("prompt_length", 0)
        prompt = int(prompt[0] if isinstance(prompt, Tensor) else prompt)
        vectors = [_pooled(find(self.op), _MODES[mode], features, prompt) for mode in _modes(module)]
        is_new = len(vectors) == 1 and "cls_token_embeddings" not in features
        features["sentence_embedding"] = vectors[0] if is_new else torch.cat(vectors, -1)
        return features


def _modes(module: Any) -> tuple[str, ...]:
    return (module.pooling_mode,) if isinstance(module.pooling_mode, str) else tuple(module.pooling_mode)


def _mask(features: Mapping[str, Any]) -> Tensor | None:
    """The module ignores one that does not fit the tokens."""
    mask = None if _PACKED in features else features.get("attention_mask")
    return mask if mask is not None and mask.shape[-1] == features["token_embeddings"].shape[1] else None


def _pooled(op: Any, mode: str, features: dict[str, Any], prompt: int) -> Tensor:
    if mode == "first" and "cls_token_embeddings" in features:
        return features["cls_token_embeddings"]
    x, offsets = features["token_embeddings"], features.get(_PACKED)
    x = x if offsets is None else x.squeeze(0)
    # The module counts positions from the first token that is no padding, as the op does once it is given a length.
    tokens = {"mask": _mask(features), "offsets": offsets, "prompt_length": prompt or None}
    y = op(x, mode, **tokens | ({"prompt_length": prompt} if mode == "weighted_mean" else {}))
    # Where no token counts the op gives zeros, and so does the module, except in these modes.
    otherwise: Any = -math.inf
    if mode == "first":
        otherwise = x[:, 0] if offsets is None else x[offsets[:-1]]
    elif mode == "last" and offsets is not None:
        otherwise = x[offsets[1:] - 1]
    elif mode != "max":
        return y
    has_tokens = op(x.new_ones(()).expand(*x.shape[:-1], 1), "first", **tokens)
    return torch.where(has_tokens.bool(), y, otherwise)


def recipe(module: nn.Module, cls: type[nn.Module]) -> Sentences | None:
    """None for any other module. Raises `Unverified` unless this release's code is still its own, and agrees."""
    if (home := pooling_class(cls)) is None:
        return None
    members = {name: getattr(member, "__func__", member) for name, member in vars(home).items()}
    # `forward` and its helpers. The public methods load and save.
    names = [name for name in members if name == "forward" or (name[:1] == "_" and name[:2] != "__")]
    methods = {name: members[name] for name in names if callable(members[name])}
    for name, method in methods.items():
        is_own = type(method) is FunctionType and method.__globals__["__name__"] == home.__module__
        if not is_own or inspect.getattr_static(cls, name) is not vars(home)[name]:
            raise Unverified(f"Pooling.{name} has been overridden, wrapped or replaced")
    helpers = tuple((name, method) for name, method in methods.items() if name != "forward")
    found = Sentences(Premises(bindings=((cls, "forward", methods["forward"]),), methods=helpers))
    if not hasattr(module, "pooling_mode") or found.obstacle(module, {}) or not _agrees(found, home):
        raise Unverified("this release of sentence-transformers pools otherwise than the op")
    return found


def pooling_class(cls: type) -> type | None:
    """The base that is sentence-transformers', found without importing that."""
    bases = (base for base in cls.__mro__ if base.__module__.startswith("sentence_transformers."))
    return next((base for base in bases if base.__name__ == "Pooling"), None)


@torch.no_grad()
def _agrees(found: Sentences, cls: Any) -> bool:
    """In every mode, with and without a prompt: for padding on either side or all over, and for packed tokens."""
    x = torch.randn(4, 6, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    mask = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, 0, 0, 0, 0], [0] * 6], device="cpu")
    padded = {"token_embeddings": x, "attention_mask": mask}
    packed = {"token_embeddings": x.view(1, 24, 3), _PACKED: torch.tensor([0, 9, 9, 10, 24], device="cpu")}
    for features, include_prompt in itertools.product((padded, packed), (True, False)):
        module = cls(3, tuple(_MODES), include_prompt)
        theirs = module.forward(features | {"prompt_length": 2})["sentence_embedding"]
        ours = found.run(reference_of, module, features | {"prompt_length": 2})["sentence_embedding"]
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=1e-9, atol=1e-12):
            return False
    return True
