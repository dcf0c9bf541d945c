"""Inductor's intermediate representation: its tensors, and a node that launches Triton kernels.

Its node for users' kernels will not do. That one compiles each kernel once more to guess what it writes, widens floats,
and uses the slow launcher. This one defines a kernel as Inductor defines its own templates.
"""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.common import TensorArg
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.triton_utils import is_unaligned_buffer
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, WrapperLine
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.functions import FloorDiv, Max
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .flat import Kernel, KernelCall, Placement, Size, SizeRange, Variant
from .symbols import python_source

Box = ir.TensorBox  # a tensor of the graph


def register_lowering(overload: Any, lower: Callable[..., Any]) -> None:
    lowering.register_lowering(overload, type_promotion_kind=None)(lower)


def require_late_names() -> None:
    """Raises for whatever `Launches` or `write_back` would miss, by when it is too late to call the op instead."""
    wrapper = PythonWrapperCodegen
    if "src_to_kernel" not in inspect.unwrap(wrapper.__init__).__code__.co_names:
        raise AttributeError("PythonWrapperCodegen sets no src_to_kernel")
    for function, count, keywords in (
        (wrapper.next_kernel_suffix, 1, ""),
        (wrapper.writeline, 2, ""),
        (wrapper.make_allocation, 6, ""),
        (IndentedBuffer.do_indent, 2, ""),
        (wrapper.define_kernel, 4, ""),
        (wrapper.generate_kernel_call, 3, "arg_types raw_args raw_keys triton_meta inductor_meta device"),
        (ir.ExternKernel.codegen_comment, 3, ""),
        (ir.IRNode.codegen_reference, 1, ""),
        (AsyncCompile.triton, 3, "device_str"),
        (triton_heuristics.template, 0, "num_stages num_warps filename triton_meta inductor_meta"),
        (lowering.mutate_to, 2, ""),
        (lowering.fallback_handler, 1, ""),
    ):
        try:
            inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords.split()))
        except TypeError as error:
            raise TypeError(f"{function.__qualname__}: {error}") from None


def lower_storage_offsets() -> None:
    """A destination that is a view is rebuilt from its storage offset. Inductor would take a symbolic one for 0."""

    def as_traced(tensor: Box) -> Size:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    register_lowering(torch.ops.aten.sym_storage_offset.default, as_traced)


def call_opaquely(overload: Any, fields: Sequence[Any]) -> Any:
    """Through the dispatcher, as Inductor calls an op that it does not know."""
    return lowering.fallback_handler(overload)(*fields)


def current_graph() -> object:
    return V.graph


def is_making_fx() -> bool:
    """In place of Python or C++. Such a graph compiles kernels as they are launched, and can give them no views."""
    return config.fx_wrapper


def disable_cuda_graphs(reason: str) -> None:
    V.graph.disable_cudagraphs_reason = reason


def in_memory(box: Box, by_rows: bool = False) -> Box:
    """The tensor as a buffer or a strided view of one, with its layout made final.

    Where that is still open, it is contiguous if `by_rows`, and otherwise the one that Inductor likes best.
    """
    node = ir.ExternKernel.realize_input(box)
    layout = node.get_layout()
    is_open = isinstance(layout, ir.FlexibleLayout) and layout.is_contiguous()
    ir.as_storage_and_layout(node, freeze=True, want_contiguous=by_rows and is_open)
    return node if isinstance(node, Box) else Box(node)


def copied(box: Box) -> Box:
    return in_memory(ir.ExternKernel.copy_input(box))


def write_back(original: Box, written: Box) -> None:
    """For a destination of which `in_memory` had to make a copy."""
    if original.get_name() != written.get_name():
        lowering.mutate_to(original, written)


def empty(shape: Sequence[Size], strides: Sequence[Size], dtype: torch.dtype, device: torch.device) -> Box:
    return lowering.empty_strided(list(shape), list(strides), dtype=dtype, device=device)


def placement(box: Box) -> Placement:
    layout = box.get_layout()
    is_aligned = not is_unaligned_buffer(TensorArg("", box.get_name(), layout.dtype))
    shape, strides = (tuple(map(simplified, sizes)) for sizes in (layout.size, layout.stride))
    return Placement(layout.dtype, shape, strides, simplified(layout.offset), is_aligned)


def owners(name: str) -> set[str]:
    """The buffer of this name, and those whose memory it is a part of."""
    buffer = V.graph.try_get_buffer(name)
    aliased = buffer.get_inputs_that_alias_output() if isinstance(buffer, ir.Buffer) else ()
    return {name}.union(*map(owners, aliased))


def simplified(size: Size) -> Size:
    """Less the `max(1, n)` with which torch keeps the strides of empty tensors positive."""
    size = V.graph.sizevars.simplify(sympy.sympify(size))
    size = size.replace(
        lambda part: isinstance(part, Max) and part.args[0] == 1 and len(part.args) == 2, lambda part: part.args[1]
    )
    return int(size) if size.is_Integer else size


def range_of(size: sympy.Expr) -> SizeRange:
    environment = V.graph.sizevars.shape_env
    example = size.xreplace(environment.backed_var_to_val)
    ranges = {symbol: environment.var_to_range[symbol] for symbol in size.free_symbols}
    # torch reasons as if a size were at least 2, but a package is given 1 too.
    ranges |= {symbol: ValueRanges(1, each.upper) for symbol, each in ranges.items() if each.lower == 2}
    found = bound_sympy(size, ranges)
    most = int(found.upper) if found.upper < 2**62 else None
    return SizeRange(int(example) if example.is_Integer else None, int(max(found.lower, 1)), most)


def guard(condition: sympy.Basic) -> None:
    """The graph runs only while this holds, as it does for the example."""
    V.graph.sizevars.shape_env.evaluate_expr(condition)


def _taken(variants: Sequence[Variant]) -> list[Size]:
    """1 for the first variant whose conditions hold, and 0 for the others. Inductor takes hours over sympy's logic."""

    def shortfall(condition: sympy.Rel) -> sympy.Expr:
        if isinstance(condition, (sympy.Eq, sympy.Ne)):
            distance = Max(condition.lhs - condition.rhs, condition.rhs - condition.lhs)
            return distance if condition.is_Equality else FloorDiv(1, 1 + distance)
        return Max(0, condition.lts - condition.gts + int("=" not in condition.rel_op))

    missed = [sum(map(shortfall, each.conditions), sympy.S.One) for each in variants]
    return [FloorDiv(1, own + sum(FloorDiv(1, each) for each in missed[:i])) for i, own in enumerate(missed)]


class _Indent(WrapperLine):
    def __init__(self, levels: int) -> None:
        self._levels = levels

    def codegen(self, code: IndentedBuffer) -> None:
        code.do_indent(self._levels)


class Launches(ir.ExternKernel):
    """The kernel calls of one of these variants, one after another, on tensors that are `in_memory`."""

    def __init__(self, variants: Sequence[Variant], tensors: Mapping[str, Box], written: Sequence[str]) -> None:
        self._variants, self._device = variants, next(iter(tensors.values())).get_device_or_error()
        # Inductor may try out every launch on the example, whatever branch it is in. An empty grid is safe from that.
        is_plain = V.graph.cpp_wrapper or config.triton.autotune_at_compile_time or not variants[0].conditions
        self._taken = _taken(variants) if is_plain else None
        sizes = collections.Counter[str]()
        for variant, taken in zip(variants, self._taken or (), strict=False):
            for slot, nbytes in variant.scratch.items():
                sizes[slot] += nbytes * taken
        scratch = {slot: empty([nbytes], [1], torch.uint8, self._device) for slot, nbytes in sizes.items()}
        tensors, written = {**tensors, **scratch}, [*written, *scratch]
        self._tensors = {name: self.unwrap_storage_for_input(box) for name, box in tensors.items()}
        used = [n for each in variants for call in each.calls for n in (*each.conditions, *call.arguments, *call.grid)]
        symbols = sorted({symbol for n in used if isinstance(n, sympy.Basic) for symbol in n.free_symbols}, key=str)
        self._grid_meta = triton_heuristics.FixedGrid.setup_grid_as_args()
        self._common_meta, self._imports = TritonKernel.inductor_meta_common(), TritonKernel.gen_common_triton_imports()
        self._properties = DeviceProperties.create(self._device)
        super().__init__(None, ir.NoneLayout(device=self._device), list(self._tensors.values()), symbols)
        buffers = {tensors[name].get_name(): tensors[name] for name in written}.values()
        self.mutation_outputs = [ir.MutationOutput(ir.NoneLayout(device=self._device), box, self) for box in buffers]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)

    def get_device(self) -> torch.device:
        return self._device

    def get_unbacked_symbol_defs(self) -> Any:
        return OrderedSet()

    def codegen(self, wrapper: Any) -> None:
        for i, variant in enumerate(self._variants):
            if self._taken:
                for kernel, arguments, (x, y, z) in variant.calls:
                    self._launch(wrapper, KernelCall(kernel, arguments, (x * self._taken[i], y, z)))
            else:
                test = " and ".join(map(python_source, variant.conditions))
                wrapper.writeline(f"{'elif' if i else 'if'} {test}:" if test else "else:")
                self._branch(wrapper, variant)

    def _branch(self, wrapper: Any, variant: Variant) -> None:
        """With scratch that no other branch has to pay for."""
        wrapper.writeline(_Indent(1))
        for slot, nbytes in variant.scratch.items():
            wrapper.writeline(wrapper.make_allocation(slot, self._device, torch.uint8, (sympy.sympify(nbytes),), (1,)))
        for call in variant.calls:
            self._launch(wrapper, call)
        if variant.scratch:
            wrapper.writeline(f"del {', '.join(variant.scratch)}")
        wrapper.writeline(_Indent(-1))

    def _launch(self, wrapper: Any, call: KernelCall) -> None:
        name, triton_meta = self._define(wrapper, call.kernel)
        values = [
            self._tensors.get(each, each) if isinstance(each, str) else sympy.sympify(each)
            for each in (*call.arguments, *call.grid)
        ]
        self.codegen_comment(wrapper, name)
        wrapper.generate_kernel_call(
            name,
            [each.codegen_reference() if isinstance(each, ir.IRNode) else each for each in values],
            arg_types=[each.get_dtype() if isinstance(each, ir.IRNode) else type(each) for each in values],
            raw_args=values,
            raw_keys=[*call.kernel.signature, "", "", ""],
            triton_meta=triton_meta,
            inductor_meta=self._grid_meta,
            device=self._device,
        )

    def _define(self, wrapper: Any, kernel: Kernel) -> tuple[str, dict[str, Any]]:
        options = kernel.options
        triton_meta: dict[str, Any] = {
            "signature": dict(kernel.signature),
            "device": self._properties,
            "constants": {},
            "configs": [kernel.attributes],
            **{option: options[option] for option in ("enable_fp_fusion", "launch_pdl") if option in options},
            "backend_options": {option: options[option] for option in ("maxnreg",) if option in options},
        }
        names, key = wrapper.src_to_kernel, repr((kernel, self._device))
        if key not in names:
            name = names[key] = f"{kernel.name}_{wrapper.next_kernel_suffix()}"
            inductor_meta = self._common_meta | self._grid_meta | {"mutated_arg_names": list(kernel.written)}
            inductor_meta |= {"kernel_name": name, "assert_indirect_indexing": options.get("debug", False)}
            lines = [
                f"async_compile.triton({name!r}, '''",
                self._imports,
                kernel.preamble,
                "",
                "@triton_heuristics.template(",
                f"    num_stages={options['num_stages']}, num_warps={options['num_warps']}, filename=__file__,",
                f"    triton_meta={triton_meta!r},",
                f"    inductor_meta={inductor_meta!r},",
                ")",
                kernel.definition(name),
                f"''', device_str={self._device.type!r})",
            ]
            wrapper.define_kernel(name, "\n".join(lines) + "\n", "# A kernel of tritonops")
        return names[key], triton_meta
