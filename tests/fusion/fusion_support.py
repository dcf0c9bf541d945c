"""The two ways into the rewrite, and a check that they change nothing."""

import torch
from model_support import agree, calls
from support import DEVICE
from torch import nn

import tritonops


def randn(*shape, dtype=torch.float32):
    """On the device of the models under test."""
    return torch.randn(shape).to(DEVICE, dtype)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def through_backend(function, args, dynamic=None, **options):
    backend = tritonops.Backend(compiler="eager", **options)  # which, unlike Inductor, forgives no wrong stride
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic), backend.report


def through_export(function, args, **options):
    module = function if isinstance(function, nn.Module) else Function(function)
    program, report = tritonops.rewrite(torch.export.export(module, tuple(x.clone() for x in args)), **options)
    return program.module(), report


def checker(route):
    def check(function, *args, **options):
        """The chains that were fused. Results and inputs must end up as they do without the rewrite."""
        ours, theirs = [x.clone() for x in args], [x.clone() for x in args]
        run, check.report = route(function, args, **options)
        with calls() as seen:
            got = run(*ours)
        agree(got, function(*theirs), strides=True)
        agree(ours, theirs)
        assert len(seen) == len(check.report.swapped)
        return [entry.kind for entry in check.report.swapped]

    return check
