"""Workload files: calls described by shapes and options, with no data. docs/workloads.md gives the format."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._core.files import cause, is_text, json_lines, read_json, require, shown, write_atomically
from .._core.geometry import View, channels_last_order, dense_strides
from .._core.quantized import E4M3, FLOAT4, TOPS
from .._core.target import Target
from .._integration.operator import OPERATORS, facts_of
from .._runtime.planning import Arguments, Request

SHIPPED = Path(__file__).parents[1] / "workloads.json"
MAX_CASES = 10_000
MAX_RANK = 16
MAX_ELEMENTS = 1 << 40

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in (
        *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
        *("float4_e2m1fn_x2", "uint8", "int8", "int16", "int32", "int64", "bool"),
    )
}

_DTYPE_ARGUMENTS = ("out_dtype", "dtype")


class WorkloadError(ValueError):
    """Its message is for the user, as it stands."""


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # None for a dense tensor
    channels_last: bool = False
    offset: int = 0  # in elements, from an aligned address

    @classmethod
    def of(cls, view: View) -> TensorSpec:
        offset = view.misalignment // view.dtype.itemsize
        for channels_last in (False, True)[: 1 + (len(view.shape) >= 3)]:
            dense = cls(view.shape, view.dtype, None, channels_last, offset)
            if dense.view.strides == view.strides:
                return dense
        return cls(view.shape, view.dtype, view.strides, False, offset)

    @property
    def view(self) -> View:
        order = channels_last_order(len(self.shape)) if self.channels_last else None
        return View("", self.dtype, self.shape, self.strides or dense_strides(self.shape, order))

    def allocate(self, device: torch.device | str) -> tuple[Tensor, Tensor]:
        """The tensor, and all of its memory as a flat one: that can be filled even where elements repeat."""
        view = self.view
        memory = torch.empty(self.offset + view.span, dtype=self.dtype, device=device)
        return memory.as_strided(view.shape, view.strides, self.offset), memory[self.offset :]

    def to_json(self, usual: torch.dtype | None = None) -> dict[str, Any]:
        optional = {
            "dtype": self.dtype != usual and _dtype_name(self.dtype),
            "strides": list(self.strides or ()),
            "layout": self.channels_last and "channels_last",
            "offset": self.offset,
        }
        return {"shape": list(self.shape)} | {field: value for field, value in optional.items() if value}


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    input: TensorSpec  # the op's first argument
    args: Mapping[str, Any]  # the others by name: tensor specs, or values as the op takes them
    model: str = ""

    @classmethod
    def of(cls, request: Request, name: str = "") -> Workload:
        """A call as it was made, after autocast."""
        definition = OPERATORS[request.op].definition
        first, *others = definition.names
        args: dict[str, Any] = {}
        for argument in others:
            value = request.arguments[argument]
            if argument in request.given:
                args[argument] = TensorSpec.of(request.given[argument])
            elif argument not in definition.defaults or _plain(value) != _plain(definition.defaults[argument]):
                args[argument] = _plain(value)
        if request.arguments.get("out_dtype") and "out_dtype" not in others:
            # Autocast chose a dtype that this op's caller can ask for only through `out`.
            args.setdefault("out", TensorSpec.of(request.results[0]))
        name = name or f"{request.op}_{'x'.join(map(str, request.given[first].shape)) or 'scalar'}"
        return cls(name, request.op, TensorSpec.of(request.given[first]), args)

    def arguments(self, device: torch.device | str = "meta", seed: int = 0) -> Arguments:
        """For `tritonops.<op>(**arguments)`. The same seed gives the same values on the same kind of device."""
        device = torch.device(device)
        arguments = {OPERATORS[self.op].definition.names[0]: self.input, **self.args}
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
        for name, spec in arguments.items():
            if isinstance(spec, TensorSpec):
                arguments[name], memory = spec.allocate(device)
                if generator is not None:
                    self._fill(name, arguments[name], memory, generator)
        return arguments

    def request(self, device: torch.device | str = "meta", target: Target | None = None, seed: int = 0) -> Request:
        with torch.autocast("cuda", enabled=False):  # a workload states its dtypes
            return OPERATORS[self.op].definition.request((), self.arguments(device, seed), target)

    def to_json(self) -> dict[str, Any]:
        def written(value: Any) -> Any:
            if isinstance(value, TensorSpec):
                return value.to_json(self.input.dtype)
            return _dtype_name(value) if isinstance(value, torch.dtype) else value

        label = {"name": self.name, "model": self.model} if self.model else {"name": self.name}
        args = {name: written(value) for name, value in self.args.items()}
        return label | {"op": self.op, "input": self.input.to_json(), "args": args}

    def _fill(self, name: str, tensor: Tensor, memory: Tensor, generator: torch.Generator) -> None:
        """With values that keep results near 1, so that a tolerance means the same for every op."""
        if name == "indices":
            tensor.copy_(self._distinct_indices(tensor, generator))
        elif name == "offsets":  # every token lies in a sequence, so that the bytes to move are known
            even = torch.linspace(0, self.input.shape[0], len(tensor), dtype=torch.float64, device=tensor.device)
            tensor.copy_(even.round())
        elif name == "mask":  # likewise
            memory.fill_(1)
        elif not tensor.is_floating_point():
            memory.random_(generator=generator)
        elif tensor.dtype.itemsize == 1:  # a destination, and torch draws no float8
            memory.view(torch.uint8).fill_(1)
        elif name in ("scale", "global_scale") and self.args.get("block_size"):  # which puts NVFP4's own near the top
            memory.fill_(8 / (TOPS[FLOAT4] * TOPS[E4M3]))
        elif name == "scale":  # of which the largest results saturate
            memory.fill_(4 / TOPS[self.request().results[0].dtype])
        elif name in ("cos", "sin"):
            memory.uniform_(-1, 1, generator=generator)
        elif name.endswith("var") or self.op.startswith("lp_pool"):
            memory.uniform_(0.5, 1.5, generator=generator)
        elif (self.op, name) in (("linear", "weight"), ("conv2d", "weight"), ("matmul", "other")):
            terms = math.prod(tensor.shape[1:]) if self.op == "conv2d" else self.input.shape[-1]
            memory.normal_(0, max(terms, 1) ** -0.5, generator=generator)
        elif name in ("weight", "norm_weight", "pre_mul", "post_mul"):
            memory.normal_(1, 0.25, generator=generator)
        else:
            memory.normal_(0.25, 1, generator=generator)  # off centre, so that a forgotten mean shows

    def _distinct_indices(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """For unpooling: each element gets its own stretch of the result's plane, and a random place in it."""
        rank = facts_of(self.op).pooled_dims
        plane, cells = like.shape[-rank:], math.prod(self.request().results[0].shape[-rank:])
        stretch = max(1, cells // max(1, plane.numel()))
        starts = torch.arange(plane.numel(), device=like.device).view(plane) * stretch
        indices = starts + torch.randint(stretch, like.shape, generator=generator, device=like.device)
        return indices.where(indices < cells, -1)  # padding can make the result smaller than the input


def load(path: Path | str | None = None, pattern: str = "") -> list[Workload]:
    """The cases whose names match `pattern`, each a valid call. `path` defaults to the shipped file."""
    path = SHIPPED if path is None else Path(path)
    wanted = name_filter(pattern)
    try:
        cases = read_json(path)
        if not isinstance(cases, list):
            raise ValueError(f"the file must hold a list of cases, got {shown(cases)}")
        if len(cases) > MAX_CASES:
            raise ValueError(f"the file has {len(cases):,} cases, and the limit is {MAX_CASES:,}")
        named: dict[str, Any] = {}
        for number, case in enumerate(cases, 1):
            if named.setdefault(_name(case, number), case) is not case:
                raise ValueError(f"case {number}: name {case['name']!r} is that of an earlier case")
        workloads = [parse(case) for name, case in named.items() if wanted.search(name)]
    except (OSError, ValueError) as error:
        raise WorkloadError(f"{path}: {cause(error)}") from None
    if not workloads:
        raise WorkloadError(f"{path}: " + (f"no case's name matches {pattern!r}" if cases else "the file has no cases"))
    return workloads


def name_filter(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise WorkloadError(f"the filter {shown(pattern)} is not a regular expression: {error}") from None


def save(path: Path | str, workloads: Iterable[Workload]) -> None:
    write_atomically(Path(path), json_lines([workload.to_json() for workload in workloads]) + "\n")


def parse(case: Any) -> Workload:
    """One case of a file, checked as far as the op itself checks a call."""
    which = ""
    try:
        which = f"case {_name(case, 1)!r}: "
        _require_fields("", case, required=("name", "op", "input"), optional=("model", "args"))
        op, model, args = case["op"], case.get("model", ""), case.get("args", {})
        require(isinstance(op, str) and op in OPERATORS, "op", "the name of a tritonops op", op)
        require(model == "" or is_text(model), "model", "printable text of at most 200 characters", model)
        definition = OPERATORS[op].definition
        others = definition.names[1:]
        _require_fields("args", args, [field for field in others if field not in definition.defaults], others)
        input = _tensor("input", case["input"], None)
        args = {name: _argument(name, value, input.dtype) for name, value in args.items()}
        workload = Workload(case["name"], op, input, args, model)
        workload.request()
    except (TypeError, ValueError, LookupError, RuntimeError, ArithmeticError) as error:
        raise WorkloadError(f"{which}{error}") from None
    return workload


def _name(case: Any, number: int) -> str:
    require(isinstance(case, dict), f"case {number}", "an object", case)
    name = case.get("name")
    require(is_text(name), f"case {number}: name", "printable text of 1 to 200 characters", name)
    return str(name)


def _argument(name: str, value: Any, usual: torch.dtype) -> Any:
    if isinstance(value, dict):
        return _tensor(f"args.{name}", value, torch.int64 if name == "indices" else usual)
    if name in _DTYPE_ARGUMENTS and value is not None:
        return _dtype(f"args.{name}", value)
    expected = "a number other than NaN, a word, a short list of them or a list of pairs"
    require(_is_option(value), f"args.{name}", expected, value)
    return _plain(value)


def _is_option(value: Any, depth: int = 2) -> bool:
    if isinstance(value, list):
        return depth > 0 and len(value) <= MAX_RANK and all(_is_option(item, depth - 1) for item in value)
    if isinstance(value, int):
        return abs(value) < 1 << 63
    return not math.isnan(value) if isinstance(value, float) else value is None or is_text(value)


def _tensor(field: str, spec: Any, usual: torch.dtype | None) -> TensorSpec:
    _require_fields(field, spec, ("shape",) if usual else ("shape", "dtype"), ("dtype", "strides", "layout", "offset"))
    shape, layout, offset = _sizes(f"{field}.shape", spec["shape"]), spec.get("layout"), spec.get("offset", 0)
    dtype = usual if usual and "dtype" not in spec else _dtype(f"{field}.dtype", spec["dtype"])
    strides = _sizes(f"{field}.strides", spec["strides"]) if "strides" in spec else None
    if strides is not None:
        require(len(strides) == len(shape), f"{field}.strides", f"{len(shape)} numbers, as shape is", spec["strides"])
        require(layout is None, f"{field}.layout", "left out where strides are given", layout)
    if layout is not None:
        require(layout == "channels_last", f"{field}.layout", '"channels_last"', layout)
        require(len(shape) >= 3, f"{field}.shape", "at least 3 sizes for channels_last", spec["shape"])
    require(type(offset) is int and 0 <= offset < 16, f"{field}.offset", "an integer from 0 to 15", offset)
    tensor = TensorSpec(shape, dtype, strides, layout is not None, offset)
    limit = "within the limit of 2^40 elements"
    require(math.prod(n or 1 for n in shape) <= MAX_ELEMENTS, f"{field}.shape", limit, spec["shape"])
    if strides:
        require(max(tensor.view.span, *strides) <= MAX_ELEMENTS, f"{field}.strides", limit, spec["strides"])
    return tensor


def _sizes(field: str, value: Any) -> tuple[int, ...]:
    valid = isinstance(value, list) and len(value) <= MAX_RANK and all(type(n) is int and n >= 0 for n in value)
    require(valid, field, f"a list of at most {MAX_RANK} integers, none negative", value)
    return tuple(value)


def _dtype(field: str, value: Any) -> torch.dtype:
    require(isinstance(value, str) and value in DTYPES, field, f"one of {', '.join(DTYPES)}", value)
    return DTYPES[value]


def _require_fields(field: str, value: Any, required: Collection[str], optional: Collection[str]) -> None:
    require(isinstance(value, dict), field, "an object", value)
    known = list(dict.fromkeys([*required, *optional]))
    for name in value:
        if name not in known:
            raise WorkloadError(f"{field or 'a case'} has no field {shown(name)}: its fields are {', '.join(known)}")
    for name in required:
        if name not in value:
            raise WorkloadError(f"{field}.{name} is missing".removeprefix("."))


def _plain(value: Any) -> Any:
    """Tuples for sequences, and Python's own numbers for NumPy's."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
