"""Plans a call for symbolic sizes as Inductor's lowering does, and runs that plan at other sizes with no Inductor."""

import importlib.util
import itertools

import sympy
import torch
from support import DEVICE

from tritonops._compat.flat import Placement, SizeRange
from tritonops._core.target import INTERPRETING, target_of
from tritonops._inductor.entry import _POINTERS
from tritonops._inductor.graph_call import GraphCall
from tritonops._integration.operator import OPERATORS

N = sympy.Symbol("n", integer=True, positive=True)
_modules = itertools.count()


def graph_call(make, example, least=1, most=None):
    """`make(n)` gives a call of which every size and stride is linear in `n`, or quadratic."""
    calls = [make(n) for n in (11, 13, 17)]
    definition = OPERATORS[calls[0].op].definition

    def fitted(*values):
        size = sympy.expand(sympy.interpolate(list(zip((11, 13, 17), values, strict=True)), N))
        return int(size) if size.is_Integer else size

    def described(*values):
        if not isinstance(values[0], torch.Tensor):
            return values[0]
        shape, strides = (tuple(map(fitted, *map(of, values))) for of in (torch.Tensor.size, torch.Tensor.stride))
        return Placement(values[0].dtype, shape, strides, fitted(*(value.storage_offset() for value in values)))

    def range_of(size):
        return SizeRange(int(size.subs(N, example)), max(1, int(size.subs(N, least))), most and int(size.subs(N, most)))

    bound = [definition.bind(call.args, call.kwargs) for call in calls]
    arguments = {name: described(*(each[name] for each in bound)) for name in bound[0]}
    return GraphCall(definition, arguments, target_of(torch.device(DEVICE)), range_of)


def load(kernel, folder):
    """Triton reads a kernel's source from its file."""
    path = folder / f"entry{next(_modules)}.py"
    path.write_text(f"import triton\nimport triton.language as tl\n{kernel.preamble}\n{kernel.definition(kernel.name)}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if INTERPRETING:  # which gives a kernel its constant parameters bare, and a module's constants as they are
        vars(module).update({name: value.value for name, value in vars(module).items() if name.startswith("CONSTANT")})
    return getattr(module, kernel.name)


def variant_at(plan, n):
    return next(each for each in plan.variants if all(condition.subs(N, n) for condition in each.conditions))


def runner(plan, folder):
    """Takes the size and the call at that size, and returns the results."""
    loaded = {}

    def run(n, subject):
        def at(sizes):
            return [int(sympy.sympify(size).subs(N, n)) for size in sizes]

        slots, variant = dict(subject.request().tensors), variant_at(plan, n)
        for slot, buffer in plan.results.items():
            slots[slot] = torch.empty_strided(at(buffer.shape), at(buffer.strides), dtype=buffer.dtype, device=DEVICE)
        for call in variant.calls:
            for name, slot in zip(call.kernel.signature, call.arguments, strict=True):
                if slot in variant.scratch and slot not in slots:
                    dtype = next(dtype for dtype, kind in _POINTERS.items() if kind == call.kernel.signature[name])
                    slots[slot] = torch.empty(at([variant.scratch[slot] / dtype.itemsize]), dtype=dtype, device=DEVICE)
            kernel = loaded.get(repr(call.kernel)) or loaded.setdefault(repr(call.kernel), load(call.kernel, folder))
            arguments = [slots[each] if isinstance(each, str) else at([each])[0] for each in call.arguments]
            arguments = [a.view(torch.int8) if "float8" in str(getattr(a, "dtype", "")) else a for a in arguments]
            kernel[tuple(at(call.grid))](*arguments, **call.kernel.options)
        return [slots[slot] for slot in plan.results]

    return run
