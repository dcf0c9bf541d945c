"""Triton's real C launcher, over a mock CUDA driver: the bytes that a GPU would get as parameters."""

import ctypes
import re
import struct
import subprocess
from pathlib import Path

import pytest
import torch
import triton
from cases import FIRST_OF_OP, SWEPT
from support import listed

from tritonops._core import target
from tritonops._core.geometry import View
from tritonops._runtime.launch import compile_launch
from tritonops._testing.driver import StandInDriver
from tritonops._tuning.worker import Worker

FORMATS = {"u32": "i", "u64": "q", "f32": "f"}
LAUNCH = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
MOCK = """
void (*on_launch)(void *, void *, void **);
int cuLaunchKernelEx(void *config, void *function, void **parameters) {
    on_launch(config, function, parameters);
    return 0;
}
"""


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = (Path(triton.__file__).parent / "backends/nvidia/driver.c").read_text()
    others = set(re.findall(r"\bcu[A-Z]\w+", source)) - {"cuLaunchKernelEx"} | {"cuPointerGetAttribute"}
    (folder / "mock.c").write_text(MOCK + "".join(f"int {name}() {{ return 0; }}\n" for name in others))
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "mock.c"], cwd=folder, check=True
    )
    paths = dict.fromkeys(("TRITON_LIBCUDA_PATH", "LD_LIBRARY_PATH"), str(folder))
    worker = Worker({"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", **paths})
    yield worker
    worker.close()


class Driver(StandInDriver):
    def __init__(self):
        from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

        super().__init__(target.DEFAULT, takes_cpu_tensors=True)
        self.launcher_cls, self._real = CudaLauncher, CudaUtils()

    def __getattr__(self, name):
        return getattr(self._real, name)

    def load_binary(self, name, binary, shared, device):
        return 1, 1, 0, 0, 1024


def run_time_values(value):
    """Flattened, without what Triton compiles in."""
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in run_time_values(item)]
    return [value] if isinstance(value, (View, float)) or (type(value) is int and value != 1) else []


def received_and_wanted(name):
    """Runs in the child."""
    torch.cuda.is_available = lambda: False  # torch must not ask the mock
    triton.runtime.driver.set_active(Driver())
    subject = next(case for case in (*FIRST_OF_OP.values(), *SWEPT) if case.name == name).build()
    request = subject.request()
    schedule, received = request.schedule(), []
    kernels = [compile_launch(launch) for launch in schedule.launches]

    def on_launch(config, function, parameters):
        kinds = re.findall(r"\.param \.(\w+)", kernels[len(received)].asm["ptx"].split(".entry")[1].split(")")[0])
        formats = [FORMATS[kind] for kind in kinds[:-2]]  # Triton's own two scratch pointers come last
        values = [
            struct.unpack(f, ctypes.string_at(parameters[i], struct.calcsize(f)))[0] for i, f in enumerate(formats)
        ]
        received.append((tuple(config[:4]), values))

    callback = LAUNCH(on_launch)
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch").value = ctypes.cast(
        callback, ctypes.c_void_p
    ).value
    results = listed(subject())

    tensors = request.tensors | {view.slot: result for view, result in zip(request.results, results, strict=True)}
    addresses, scratch = {slot: t.data_ptr() for slot, t in tensors.items()}, {v.slot: at for v, at in schedule.scratch}
    wanted, arena = [], None
    for launch, (_, values) in zip(schedule.launches, received, strict=True):
        dynamic = [
            a for a, p in zip((launch.tensors, *launch.args), launch.kernel.params, strict=True) if not p.is_constexpr
        ]
        expected = []
        for leaf, value in zip(run_time_values(tuple(dynamic)), values, strict=True):
            if isinstance(leaf, View) and leaf.slot in scratch:
                arena = arena or value - scratch[leaf.slot]
                expected.append(arena + scratch[leaf.slot])
            elif isinstance(leaf, View):
                expected.append(addresses[leaf.slot])
            else:
                expected.append(ctypes.c_float(leaf).value if isinstance(leaf, float) else leaf)
        wanted.append(((*launch.grid, 32 * launch.options["num_warps"]), expected))
    return received, wanted


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case.name in ("layer norm", "channels-last groups") else pytest.mark.exhaustive)
        for case in dict.fromkeys((*FIRST_OF_OP.values(), *SWEPT))
    ],
    ids=str,
)
def test_parameters_arrive_in_the_kernels_order(child, case):
    received, wanted = child.call(received_and_wanted, case.name, timeout=300)
    assert received
    assert received == wanted
