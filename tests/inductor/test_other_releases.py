"""Where a private name of Inductor is gone or has changed, a graph calls the plain custom op, with one warning."""

import ast
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
from support import DEVICE, assert_close
from torch._inductor import lowering as inductors
from torch._inductor import pattern_matcher  # noqa: F401 (a test keeps it from being imported later)
from torch._inductor.utils import run_and_get_code

import tritonops
from tritonops._compat import inductor_ir
from tritonops._inductor import lowering

TREE = ast.parse(Path(inductor_ir.__file__).read_text())
IMPORTED = {
    alias.name: node.module
    for node in TREE.body
    if isinstance(node, ast.ImportFrom) and node.module.startswith("torch.")
    for alias in node.names
}
CHAINS = {
    ast.unparse(node) for node in ast.walk(TREE) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
}
# Whatever is reached from an import or from the wrapper, less what only other calls than the one below need.
USED = sorted(
    {re.sub(r"^wrapper\.", "PythonWrapperCodegen.", chain) for chain in CHAINS if re.fullmatch(r"[\w.]+", chain)}
    - {"ir.TensorBox", "V.graph.current_node", "V.graph.current_node.meta", "ir.ExternKernel.copy_input"}
    - {
        "V.graph.sizevars.shape_env.evaluate_expr",
        "PythonWrapperCodegen.__init__",
        "PythonWrapperCodegen.src_to_kernel",
    }
)
USED = [chain for chain in USED if chain.partition(".")[0] in IMPORTED]


class Without:
    """Stands for a module or class as tritonops sees it, since Inductor still needs its own names."""

    def __init__(self, real, path, changed=None):
        self._real, self._path, self._changed = real, path, changed
        self.__init__ = real.__init__

    def __getattr__(self, name):
        if name != self._path[0]:
            return getattr(self._real, name)
        if self._path[1:]:
            return Without(getattr(self._real, name), self._path[1:], self._changed)
        if self._changed:
            return self._changed
        raise AttributeError(f"no attribute {name!r}")

    def __call__(self, *args, **kwargs):
        return self._real(*args, **kwargs)

    def __instancecheck__(self, instance):
        return isinstance(instance, self._real)


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    def forget():
        torch.compiler.reset()
        lowering.register.cache_clear()
        for overload in [each for each in inductors.lowerings if "tritonops" in str(each)]:
            del inductors.lowerings[overload]

    with monkeypatch.context() as patch, torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
        patch.setattr(lowering, "_faults", [])
        forget()
        yield
    forget()


def check_calls_the_op(cause):
    def function(x, r):
        return tritonops.rms_norm(x, (8,), pre_add=r, sum_out=r)

    x, ours = torch.randn(4, 8, device=DEVICE), torch.randn(4, 8, device=DEVICE)
    theirs = ours.clone()
    for tensor in (x, ours):
        torch._dynamo.mark_dynamic(tensor, 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got, [source] = run_and_get_code(torch.compile(function, fullgraph=True), x, ours)
    assert_close(got, function(x, theirs))
    assert_close(ours, theirs)
    [message] = [str(each.message) for each in caught if "tritonops" in str(each.message)]
    assert cause in message and re.search(r"^[^#\n]*torch\.ops\.tritonops\.rms_norm", source, re.MULTILINE)


@pytest.mark.parametrize("name", IMPORTED)
def test_an_import_is_gone(name, monkeypatch):
    module = sys.modules[IMPORTED[name]]
    monkeypatch.delitem(sys.modules, inductor_ir.__name__)
    monkeypatch.delattr(tritonops._compat, "inductor_ir")
    monkeypatch.delattr(module, name)
    if f"{module.__name__}.{name}" in sys.modules:
        monkeypatch.delitem(sys.modules, f"{module.__name__}.{name}")
        monkeypatch.setattr(module, "__path__", [])
    with pytest.warns(RuntimeWarning, match="plain custom ops") as caught:
        lowering.register()
    [warning] = caught
    assert name in str(warning.message) and torch.ops.tritonops.rms_norm.default not in inductors.lowerings


ON_THE_CPU = ("ir.ExternKernel.realize_input", "PythonWrapperCodegen.define_kernel")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (name not in ON_THE_CPU)) for name in USED]
)
def test_a_name_is_gone(name, monkeypatch):
    owner, *path = name.split(".")
    monkeypatch.setattr(inductor_ir, owner, Without(getattr(inductor_ir, owner), path))
    check_calls_the_op(path[-1])


def test_the_wrapper_keeps_its_kernels_elsewhere(monkeypatch):
    wrapper = Without(inductor_ir.PythonWrapperCodegen, [""])
    wrapper.__init__ = lambda self: None
    monkeypatch.setattr(inductor_ir, "PythonWrapperCodegen", wrapper)
    check_calls_the_op("src_to_kernel")


def test_a_function_takes_other_arguments(monkeypatch):
    def generate_kernel_call(self, name, arguments): ...

    changed = Without(inductor_ir.PythonWrapperCodegen, ["generate_kernel_call"], generate_kernel_call)
    monkeypatch.setattr(inductor_ir, "PythonWrapperCodegen", changed)
    check_calls_the_op("generate_kernel_call")
