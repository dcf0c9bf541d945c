"""Finds the recipe for one module: by whose code it runs, or else by what that code computes."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from .._integration.operator import OPERATORS, facts_of
from .._ops.forwards import FORWARDS, SWITCHES, TENSORS
from . import probe, sentences
from .proof import code
from .proof.premises import Unverified
from .recipes import Recipe, Stock, Variant
from .sentences import Sentences

LAYERS = tuple(base for base, (op, _) in FORWARDS.items() if facts_of(op).is_layer)
POOL_NAME = re.compile(r"Pool(?!er)")
# With `forward`, the methods by which a subclass can change what torch's modules compute.
_METHODS = ("forward", "_apply_instance_norm", "_handle_no_batch_input", "_conv_forward")


class Chooser:
    """Remembers what the probe found, since a model has many modules that are alike."""

    def __init__(self) -> None:
        self._verdicts: dict[Any, Variant | Unverified] = {}

    def recipe(self, module: nn.Module, cls: type[nn.Module], keep_channels_last: bool) -> Recipe | Sentences:
        """For `module` as an instance of `cls`. Raises `Unverified` where there is none."""
        known = _stock(module, cls, keep_channels_last) or sentences.recipe(module, cls)
        recipe = known or self._variant(module, cls, keep_channels_last)
        if name := recipe.premises and recipe.premises.broken(module):
            raise Unverified(f"its {name} was replaced on the instance")
        return recipe

    def _variant(self, module: nn.Module, cls: type[nn.Module], keep_channels_last: bool) -> Variant:
        if issubclass(cls, LAYERS) or POOL_NAME.search(cls.__name__):
            raise Unverified("it has a forward of its own")
        key = (cls, keep_channels_last, probe.fingerprint(module))
        verdict = self._verdicts.get(key)
        if verdict is None or (isinstance(verdict, Variant) and verdict.premises and verdict.premises.broken(module)):
            try:
                verdict = probe.identify(module, cls, keep_channels_last)
            except Unverified as reason:
                verdict = Unverified(*reason.args)  # with no traceback, which would keep the module alive
            self._verdicts[key] = verdict
        if isinstance(verdict, Unverified):
            raise Unverified(*verdict.args)
        return verdict


def _stock(module: nn.Module, cls: type[nn.Module], keep_channels_last: bool) -> Stock | None:
    for base, (op, _) in FORWARDS.items():
        if issubclass(cls, base) and all(getattr(cls, m, None) is getattr(base, m, None) for m in _METHODS):
            arguments = OPERATORS[op].definition.positional[1:]
            tensors = tuple(name for name in TENSORS if name in arguments)
            settings = tuple(name for name in (*arguments, *SWITCHES) if name not in TENSORS and hasattr(module, name))
            return Stock(op, keep_channels_last, code.premises_of(cls), tensors, settings)
    return None
