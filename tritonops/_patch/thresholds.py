"""The size of input from which an eager call on a GPU is worth making on the kernels.

While the GPU waits for the host, a call costs what its Python costs. Most of torch's modules make one call into C++,
which no launch from Python can match. Ours is the faster once torch's kernel alone outlasts our time on the host.
"""

from __future__ import annotations

from .._integration.operator import facts_of
from .recipes import Recipe, Variant

# Estimates, neither timed on a GPU: a patched module's cost to the host, and the traffic that torch's kernels sustain.
_HOST_SECONDS = 20e-6
_BYTES_PER_SECOND = 0.8e12
_BYTES_PER_ELEMENT = 4  # read and written in half precision
ELEMENTS = round(_HOST_SECONDS * _BYTES_PER_SECOND / _BYTES_PER_ELEMENT)

_COSTLY_CALLS = 4  # a forward that spells its norm out in as many calls costs the host more than ours at any size


def threshold(recipe: Recipe) -> int:
    """In elements of the input. It is 0 where the kernels take every size."""
    facts, is_spelled_out = facts_of(recipe.op), isinstance(recipe, Variant) and recipe.calls >= _COSTLY_CALLS
    # `layers=True` asks for layers by name, and the size of an input says little about their time.
    return 0 if is_spelled_out or facts.costly_in_torch or facts.is_layer else ELEMENTS
