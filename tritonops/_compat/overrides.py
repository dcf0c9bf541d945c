"""Stands in front of ATen's kernels, and of the call that hands Dynamo's graph to Inductor."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey

Kernel = Callable[..., Any]  # takes the dispatcher's keys, and then the op's arguments

_BELOW_SELECTION = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


@contextlib.contextmanager
def in_front_of(overload: Any, wrap: Callable[[Kernel], Kernel], backends: Sequence[str]) -> Iterator[None]:
    """`wrap` takes what hands a call on to torch, and gives the kernel that gets each call first.

    An op that has a kernel for the device is met there. A composite one has dissolved by then, so it is met at
    autograd's key, which inference mode skips. The device's key will not do for that: tracers would then take the op
    for one with a kernel, and stop decomposing it. `BackendSelect` is never skipped, and lies below all modes.
    """
    if overload.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
        kernels = {key: _decomposing(overload, key) for key in (f"Autograd{backend}" for backend in backends)}
        kernels["BackendSelect"] = lambda keys, *args: overload.redispatch(keys & _BELOW_SELECTION, *args)
    else:
        kernels = {backend: torch.library.get_kernel(overload, backend).call_boxed for backend in backends}
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for key, kernel in kernels.items():
                library.impl(overload, wrap(kernel), key, with_keyset=True, allow_override=True)
        overload._dispatch_cache.clear()  # of the Python dispatcher, which tracing uses
        yield
    finally:
        library._destroy()
        overload._dispatch_cache.clear()


def _decomposing(overload: Any, key: str) -> Kernel:
    original = torch.library.get_kernel(overload, key).call_boxed

    def kernel(keys: Any, *args: Any) -> Any:
        is_traced = torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher)
        return overload.decompose(*args) if is_traced else original(keys, *args)

    return kernel


@contextlib.contextmanager
def in_front_of_inductor(compile: Callable[..., Any]) -> Iterator[None]:
    """`compile` takes a graph, its inputs, Inductor as `torch.compile` has set it up, and that one's call.

    Inductor's own hook, a custom pass, is seen by one thread only, is skipped on a cache hit, and may be the user's.
    """
    wrapper: Any = torch._TorchCompileInductorWrapper
    original = wrapper.__call__

    @functools.wraps(original)
    def call(self: Any, graph: Any, inputs: Any, **keywords: Any) -> Any:
        return compile(graph, inputs, self, functools.partial(original, self, **keywords))

    wrapper.__call__ = call
    try:
        yield
    finally:
        if wrapper.__call__ is call:  # otherwise somebody else's stands in front, and goes on calling this one
            wrapper.__call__ = original
