"""A model with its inputs: one of the zoo's, or what a user's function returns."""

from __future__ import annotations

import copy
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .zoo import MODELS, randomize_norms

LAYOUTS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}


class Subject(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> Subject:
        return self._replace(args=_mapped(change, self.args), kwargs=_mapped(change, self.kwargs))

    def cast(self, dtype: torch.dtype) -> Subject:
        """A copy, with every floating-point tensor in `dtype`."""
        changed = self.with_inputs(lambda x: x.to(dtype) if x.is_floating_point() else x)
        return changed._replace(model=copy.deepcopy(self.model).to(dtype))

    def results(self, run: Callable[..., Any] | None = None) -> list[Tensor]:
        """The floating-point ones, of the model or of `run`. It gets copies of the inputs, which it may overwrite."""
        _, args, kwargs = self.with_inputs(torch.clone)
        return [x for x in tensors((self.model if run is None else run)(*args, **kwargs)) if x.is_floating_point()]

    def describe_inputs(self) -> str:
        inputs = tensors((self.args, self.kwargs))
        return ", ".join(f"{list(x.shape)} {str(x.dtype).removeprefix('torch.')}" for x in inputs)


def load(name: str, layout: str | None, on_gpu: bool) -> Subject:
    """The zoo's are channels-last unless `layout` says otherwise. A user's is left as it is, but for its device."""
    device = torch.device("cuda" if on_gpu else "cpu")
    if name in MODELS:
        with device:
            model, x = MODELS[name].build(not on_gpu)
        subject = Subject(randomize_norms(model), (x,), {}).cast(MODELS[name].dtype if on_gpu else torch.float32)
        layout = layout or "channels_last"
    else:
        subject = _unpacked(pkgutil.resolve_name(name)())
    subject.model.eval().to(device)
    return _in_layout(subject.with_inputs(lambda x: x.detach().to(device)), layout)


def load_unfilled(name: str, layout: str | None) -> Subject:
    """One of the zoo's as it is on a GPU, but on the CPU and with no values in its tensors."""
    with torch.device("meta"):
        model, x = MODELS[name].build(False)
    dtype = MODELS[name].dtype
    model, (x,), _ = _in_layout(Subject(model.eval().to(dtype), (x.to(dtype),), {}), layout or "channels_last")
    return Subject(model.to_empty(device="cpu"), (torch.empty_like(x, device="cpu"),), {})


def _in_layout(subject: Subject, layout: str | None) -> Subject:
    if layout is None:
        return subject
    for tensor in (*subject.model.parameters(), *subject.model.buffers()):
        tensor.data = _laid_out(tensor.data, layout)
    return subject.with_inputs(lambda x: _laid_out(x, layout))


def tensors(value: Any) -> Iterator[Tensor]:
    """Those in any nest of tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(item)


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(change, item) for item in value)
    if type(value) is dict:
        return {name: _mapped(change, item) for name, item in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def _laid_out(tensor: Tensor, layout: str) -> Tensor:
    return tensor.to(memory_format=LAYOUTS[layout]) if tensor.dim() == 4 else tensor


def _unpacked(returned: Any) -> Subject:
    match returned:
        case [nn.Module() as model, Tensor() as input]:
            return Subject(model, (input,), {})
        case [nn.Module() as model, [*args]]:
            return Subject(model, tuple(args), {})
        case [nn.Module() as model, Mapping() as kwargs]:
            return Subject(model, (), dict(kwargs))
        case [nn.Module() as model, [*args], Mapping() as kwargs]:
            return Subject(model, tuple(args), dict(kwargs))
    kinds = ", ".join(type(item).__name__ for item in (returned if isinstance(returned, tuple) else [returned]))
    raise TypeError(f"it must return a torch.nn.Module and its inputs as a tensor, a tuple or a dict, got {kinds}")
