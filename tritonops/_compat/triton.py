"""Triton's driver and interpreter."""

from __future__ import annotations

import functools
from typing import Any

from triton.runtime import driver


def chosen_driver() -> Any:
    """Triton's active driver, or None. `driver.active` would start a GPU's, or raise where there is no GPU."""
    return driver._active


@functools.cache
def mend_interpreted_loops() -> None:
    """Triton 3.6 takes a loop's bound as `int` of an array of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
