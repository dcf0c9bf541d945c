"""Seeded random programs around the rewrite's patterns, as source text that a failure can print.

A program is a few patterns in a row. Between their steps come views, writes, casts, and other uses of values that are
already there. A new pattern gets a line in `CORES`, `BEFORE` or `AFTER`.
"""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from support import DEVICE

import tritonops

# In a step, {x} is the value so far, {y} any tensor of its shape, {c} an operand for each channel, {w} one for each
# column, and {any} any tensor at all. `wide` is float32, or float64 if `dtype` is.
ACTIVATIONS = [
    "F.relu({x})", "F.relu({x}, inplace=True)", "F.relu(input={x}, inplace=True)", "{x}.relu_()", "F.silu({x})",
    "F.silu({x}, True)", "F.gelu({x})", "{x}.tanh()", "{x} * {x}.sigmoid()", "F.leaky_relu({x}, 0.2)",
    "{x}.clamp(-0.5, 1.0)", "{x}.clamp_(-1, 1)", "torch.sigmoid({x}, out={y})", "F.hardtanh({x}, -1.0, 0.5)",
]  # fmt: skip
ARITHMETIC = [
    "{x} + {y}", "{y} + {x}", "{x} + {c}", "{x} * {c}", "{x} * {y}", "{x} * {w}", "{x} + {w}", "{x}.add_({y})",
    "{y}.add_({x})", "{x}.mul_({c})", "{y}.mul_({x})", "torch.add({x}, other={y})", "torch.add({x}, {y}, alpha=2)",
    "torch.addcmul({y}, {x}, {c})", "torch.mul({x}, {c}, out={y})", "{x} * (1 + {c})", "{x} * (1 + {w})",
    "{x} * (1 + {y}) + {c}", "{x} * 2.0 * {c}", "{x} * {c} * 3",
    "{x} + 0.0", "{x} / 1.0", "{x} * 1", "{x} * ({x}.shape[0] / 2)",
]  # fmt: skip
CONVERSIONS = [
    "{x}.to(wide)", "{x}.to(dtype)", "{x}.to(wide).to(dtype)", "{x}.bfloat16().to(dtype)", "{x}.double().to(dtype)",
    "{x}.contiguous()", "{x}.contiguous(memory_format=torch.channels_last)", "F.dropout({x}, 0.5, False)",
    "{x}.view_as({x})", "{x}[...]", "{x}.flatten(2).view({x}.shape)", "{x}.clone()",
]  # fmt: skip
BEFORE = [
    *ACTIVATIONS[:8], *ARITHMETIC, *CONVERSIONS, *["F.conv2d({x}, k, v)"] * 5,
    "F.conv2d({x}, k, v) + F.conv2d(r, k, p)", "(far - centre) * {c}", "(far + -centre) * {c}",
    "F.batch_norm(far, centre.flatten(), p, v, v)", *["F.batch_norm({x}, v, p, p, v).relu()"] * 3, "{x} * F.silu({y})",
]  # fmt: skip
CORES = [
    "F.layer_norm({x}, {x}.shape[-1:])", "F.layer_norm({x}, (6,), w, w)", "F.rms_norm({x}, (6,), w, 1e-3)",
    "F.rms_norm({x}, {x}.shape[-1:], eps=1e-3)", "F.group_norm({x}, 2)", "F.group_norm({x}, 2, p, v)",
    "F.instance_norm({x}, eps=1e-2)", "F.instance_norm({x}, v, p, use_input_stats=False)",
    "F.batch_norm({x}, v, p, p, v)", "F.batch_norm({x}, v, p, training=True)", "F.normalize({x}, eps=1e-2)",
    "F.local_response_norm({x}, 2)", "{x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + 1e-2)",
    "{x} * torch.rsqrt({x}.to(wide).square().mean(1, keepdim=True) + 1e-2)",
    "{x} * torch.rsqrt(torch.mean({x}.pow(2), -1, True, out=row[:, :, : {x}.shape[2]]) + 1e-2)",
    "F.layer_norm({x}.permute(0, 2, 3, 1), (4,), p, v).permute(0, 3, 1, 2)", "response_norm({x}, {c}, {c})",
    "F.max_pool2d({x}, 3, 1, 1)", "F.max_pool2d({x}, 2)", "F.avg_pool2d({x}, 3, 1, 1)", "F.avg_pool2d({x}, 2)",
    "F.max_pool2d({x}, 3, 1, 1, return_indices=True)[0]", "F.adaptive_avg_pool2d({x}, 1)",
    "{x}.mean((2, 3))[..., None, None]", "{x}.mean((2, 3), keepdim=True)", "tritonops.group_norm({x}, 2, pre_add={y})",
    "tritonops.instance_norm({x}, eps=0.1)", "tritonops.rms_norm({x}, (6,), w, 1e-3, pre_add={y}, return_sum=True)[0]",
    "tritonops.layer_norm({x}, (6,), pre_mul={c}, post_add={y})", "tritonops.layer_norm({x}, (6,), out={y})",
    "tritonops.rms_norm({x}, (6,), w, 1e-3, weight_offset=1.0, activation='silu')",
    "tritonops.max_pool2d({x}, 3, 1, 1, pre_add={c})", "tritonops.avg_pool2d({x}, 3, 1, 1, pre_bias={c}, pre_mul={c})",
    "tritonops.avg_pool2d({x}, 3, 1, 1, pre_mean={c}, pre_var={c}.abs(), pre_eps=0.5)",
    "F.normalize({x}, eps=1e-2) * 2.0 * {c}", "tritonops.normalize({x}, eps=1e-2, post_scale=-3.0)",
    "tritonops.group_norm({x}, 2, pre_add={y}, pre_add_bias={c})",
    "through_float8(F.rms_norm({x}, (6,), w, 1e-3))", "through_float8(F.layer_norm({x} + {y}, (6,)))",
    "through_float8(F.rms_norm({x}, (6,), w, 1e-3) * F.silu({y}))",
    "tritonops.batch_norm({x}, v, p, activation='relu')",
    "rotated(F.rms_norm({x}, (6,), w, 1e-3), {w}, {y})", "F.rms_norm({x}, (6,), w, 1e-3) * F.silu({y})",
    "assigned(F.rms_norm({x}.flatten(2), (24,), eps=1e-3).view({x}.shape), {w}, {c} * {w})",
]  # fmt: skip
JOINS = [
    "F.pad({x}, (1, 1))[..., 1:-1]", "F.pad({x}, (0, 0, 1, 2), value=0.5)", "torch.cat([{y}, {x}], 1)[:, 2:6]",
    "torch.cat([{x}, {y}, r])", "F.pad(torch.cat([{y}, {x}], 2), (1, 1, 1, 0))[..., -4:, :6]",
]  # fmt: skip
AFTER = [*ACTIVATIONS, *ARITHMETIC, *CONVERSIONS, *JOINS, "F.conv2d({x}, k)", "F.interpolate({x}, size=(4, 6))"]
ASIDES = [
    "{any}[0]", "{any}.flatten()", "{any}.reshape(2, -1)", "{any}.view(2, -1)", "{any}.contiguous()", "{any}.mT",
    "{any}.view({any}.dtype)", "{any}.detach()", "{any}.chunk(2, 1)[1]", "{any}.flip(0)", "{any}.cos()",
    "{any}.mul_(-0.5)", "{any}[0].zero_()", "{any}.flatten().add_(1)", "{any}.contiguous().relu_()",
    "{any}.reshape(2, -1).neg_()", "F.relu({any}, True)", "torch.neg({x}, out={y})", "{y}.copy_({x})",
    "{x}.as_strided((2, 2), (1, 2)).clone()", "{x}.flatten(1).add_(1)", "{x}.flatten()", "{x}[1]", "{x}.mul_(0.5)",
]  # fmt: skip
INPUTS = ("x", "r", "far", "row", "centre", "c", "w", "v", "p", "k")
BATCHED = INPUTS[:4]
# On CUDA, the layout of a float64 convolution depends on the library behind it, and tracing cannot foresee it.
DTYPES = [torch.float32] * 6 + [torch.bfloat16, torch.float16, torch.float64 if DEVICE == "cpu" else torch.float32]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
}


def response_norm(x, weight, bias):
    g = x.norm(p=2, dim=(2, 3), keepdim=True)
    return x + (weight * (x * (g / (g.mean(1, keepdim=True) + 1e-2))) + bias)


def rotated(y, cos, sin):
    return y * cos + torch.cat((-y[..., 3:], y[..., :3]), -1) * sin


def assigned(y, cos, sin):
    (a, b), out = y.unflatten(-1, (-1, 2)).unbind(-1), torch.empty_like(y)
    out[..., 0::2] = a * (cos := cos[..., 0::2]) - b * (sin := sin[..., 1::2])
    out[..., 1::2] = a * sin + b * cos
    return out


def through_float8(y):
    scales = y.abs().amax(-1, keepdim=True).float().clamp(min=1e-8) / 448
    return ((y / scales).to(torch.float8_e4m3fn).float() * scales).to(y.dtype)


@dataclass(frozen=True)
class Program:
    source: str
    dtype: torch.dtype
    layouts: tuple[str, str]  # of x and r
    batch: int

    def function(self, dtype=None):
        namespace = _namespace(dtype or self.dtype)
        exec(self.source, namespace)
        return namespace["program"]

    def inputs(self, draw, batch=None, layouts=None):
        batch, generator = batch or self.batch, torch.Generator().manual_seed(draw)

        def randn(*shape):
            return torch.randn(shape, generator=generator)

        offset = 1e5 if self.dtype.itemsize > 2 else 4.0
        x, r = (LAYOUTS[name](randn(batch, 4, 4, 6)) for name in layouts or self.layouts)
        tensors = [x, r, randn(batch, 4, 4, 6) + offset, randn(batch, 4, 4, 1), torch.full((4, 1, 1), offset)]
        tensors += [randn(4, 1, 1), randn(6), randn(4), randn(4).abs() + 0.5, randn(4, 4, 1, 1) / 2]
        return [tensor.to(DEVICE, self.dtype) for tensor in tensors]


def _namespace(dtype):
    modules = {
        "torch": torch,
        "F": F,
        "tritonops": tritonops,
    }
    helpers = {helper.__name__: helper for helper in (response_norm, rotated, assigned, through_float8)}
    return modules | helpers | {"dtype": dtype, "wide": torch.promote_types(dtype, torch.float32)}


class _Writer:
    """Runs each step as it is written, and leaves out those that torch refuses."""

    def __init__(self, rng, dtype, inputs):
        self._rng, self.lines = rng, []
        self._values = _namespace(dtype) | dict(zip(INPUTS, inputs, strict=True))
        self.tensors = ["x", "r"]

    def step(self, templates, x):
        """The name of the result, or `x` if there is none."""
        choose, values = self._rng.choice, self._values
        alike = [name for name in self.tensors if values[name].shape == values[x].shape]
        operands = {"y": choose(alike), "c": "c", "w": "w", "any": choose([*self.tensors[-4:], "c"])}
        name = f"t{len(self.lines)}"
        line = f"{name} = {choose(templates).format(x=x, **operands)}"
        try:
            exec(line, values)
        except (RuntimeError, ValueError, IndexError):
            return x
        self.lines.append(line)
        self.tensors.append(name)
        return name


def generate(seed):
    rng = random.Random(seed)
    layouts = tuple(rng.choices(list(LAYOUTS), (5, 5, 1), k=2))
    empty = Program("", rng.choice(DTYPES), layouts, batch=1 if seed % 4 == 3 else 2)
    writer, x = _Writer(rng, empty.dtype, empty.inputs(0)), "x"
    for _ in range(rng.choice((1, 1, 2, 2, 3))):
        for templates in [BEFORE] * rng.randrange(4) + [CORES] + [AFTER] * rng.randrange(4):
            x = writer.step(templates, x)
            if rng.random() < 0.2:
                writer.step(ASIDES, x)
    returned = dict.fromkeys([x, *(name for name in writer.tensors[2:] if rng.random() < 0.15)])
    body = "".join(f"    {line}\n" for line in (*writer.lines, f"return {', '.join(returned)},"))
    return Program(f"def program({', '.join(INPUTS)}):\n{body}", empty.dtype, layouts, empty.batch)
