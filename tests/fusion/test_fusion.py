"""The compile backend and `rewrite`: what is fused, and that results, dtypes, strides and side effects are kept."""

import copy
import importlib.metadata
import io

import pytest
import torch
import torch.nn.functional as F
from fusion_support import Function, randn, through_backend
from model_support import agree, calls, randomized
from support import DEVICE, channels_last
from torch import nn

import tritonops

IMAGE = (2, 4, 3, 6)


def gn(x):
    return F.group_norm(x, 2)


def ln(x):
    return F.layer_norm(x, x.shape[-1:])


def added_in_place(x, r):
    y = gn(x)
    y += r
    return F.relu(y, inplace=True)


def renamed_after_mutation(x, r):
    y = gn(x)
    y.add_(r)
    y.relu_()
    return y


def residual_stream(x, r):
    s = x + r
    return ln(s).cos() + s


def private_sum(x, r):
    s = x * 2
    s += r
    return ln(s)


def spelled_out(x, r):
    s = x + r
    wide = s.float()
    return r[0, 0, 0] * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-2)).to(x.dtype), s


def gated_residual(x, r):
    s = (x + r[0, 0, 0]) * r[:, :1] + r
    return ln(s) * (1 + r[:1]) + r[:, :1], s


def response_norm(x, r):
    x = F.gelu(x)
    g = x.norm(p=2, dim=(1, 2), keepdim=True)
    return x + torch.addcmul(r[0, 0, 0], r[1, 1, 1], x * (g / (g.mean(dim=-1, keepdim=True) + 1e-6)))


def bn(x, r):
    return F.batch_norm(x, r[0, :, 0, 0], r[1, :, 0, 0].exp(), r[0, :, 1, 0], r[1, :, 1, 0])


FUSED = {
    "add + group_norm + silu": lambda x, r: F.silu(gn(r[:, :, :1, :1] + x)),
    "add + layer_norm": residual_stream,
    "add + layer_norm ": private_sum,
    "add + rms_norm": spelled_out,
    "add + rms_norm ": lambda x, r: F.rms_norm(F.dropout(torch.add(x, r), 0.5, False) / 1.0, (6,)),
    "layer_norm + mul + add": lambda x, r: ln(x) * (1 + r[:, :1]) + r[:1],
    "layer_norm + addcmul": lambda x, r: torch.addcmul(r[:1], ln(x), r[:, :1]),
    "group_norm + add + relu": added_in_place,
    "group_norm + add + relu ": renamed_after_mutation,
    "group_norm + add + tanh": lambda x, r: (r + F.dropout(gn(x), 0.5, training=False)).tanh(),
    "batch_norm + leaky_relu": lambda x, r: F.leaky_relu(F.batch_norm(x, r[0, :, 0, 0], r[1, :, 0, 0].exp()), 0.3),
    "instance_norm + hardtanh": lambda x, r: F.hardtanh(F.instance_norm(x, eps=0.1), -0.5, 0.7),
    "max_pool2d + gelu": lambda x, r: F.gelu(F.max_pool2d(x, 2, ceil_mode=True), approximate="tanh"),
    "avg_pool2d + relu": lambda x, r: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False).relu(),
    "adaptive_avg_pool2d + sigmoid": lambda x, r: torch.sigmoid(F.adaptive_avg_pool2d(x, 1)),
    "add + mul + add + layer_norm + mul + add": gated_residual,
    "addcmul + layer_norm": lambda x, r: ln(torch.addcmul(r, x, r[:, :1])),
    "rms_norm": lambda x, r: F.rms_norm(x, (6,)) * (1 + r[0, 0, 0]),
    "channel_layer_norm + gelu": lambda x, r: F.gelu(ln(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)),
    "channel_layer_norm + mul": lambda x, r: x * torch.rsqrt(x.square().mean(1, keepdim=True) + 0.1) * r[0, :, :1, :1],
    "channel_layer_norm + add": lambda x, r: F.rms_norm(x.movedim(1, -1), (4,), r[0, :, 0, 0]).movedim(-1, 1) + r,
    "normalize + mul + mul + silu": lambda x, r: F.silu(F.normalize(x.float()) * 2.0 * r[0, :, :1, :1]),
    "gelu + global_response_norm": response_norm,
    "batch_norm + relu + max_pool2d": lambda x, r: F.max_pool2d(bn(x, r).relu(), 3, 2, 1),
    "add + relu + adaptive_avg_pool2d": lambda x, r: (x + r).relu().mean((2, 3)),
    "max_pool2d": lambda x, r: F.max_pool2d(x, 2, return_indices=True),
    "group_norm + silu": lambda x, r: F.silu(torch.group_norm(x, 2, r[0, :, 0, 0], eps=0.1)).half(),
}


@pytest.mark.parametrize("name", FUSED)
def test_patterns(fused, name):
    assert fused(FUSED[name], randn(*IMAGE), channels_last(randn(*IMAGE))) == [name.strip()]


def caller_sees_the_sum(x, r):
    x += r
    return ln(x)


def view_sees_the_sum(x, r):
    s = x * 2
    view = s[0]
    s += r
    return ln(s), view


def accumulated_into_the_input(x, r):
    r += gn(x)
    return r * 2


def input_changed_halfway(x, r):
    y = gn(x)
    x.mul_(-2).add_(r)
    return y.relu()


def input_changed_by_a_positional_flag(x, r):
    y = gn(x)
    F.relu(x, True)
    return y.sigmoid()


def operand_changed_halfway(x, r):
    s = x + r
    r[0] = 0
    return ln(s)


def used_before_activation(x, r):
    y = gn(x)
    return y.relu(), y


def sum_needed_halfway(x, r):
    s = x + r
    return ln(s) * s.cos()


def gelu(x):
    return x.cos()


# With the longest chain that is safe.
TRAPS = [
    (caller_sees_the_sum, "layer_norm"),
    (view_sees_the_sum, "layer_norm"),
    (accumulated_into_the_input, "group_norm"),
    (input_changed_halfway, "group_norm"),
    (input_changed_by_a_positional_flag, "group_norm"),
    (operand_changed_halfway, "layer_norm"),
    (used_before_activation, "group_norm"),
    (sum_needed_halfway, "layer_norm + mul"),
    (lambda x, r: gelu(gn(x)), "group_norm"),
    (lambda x, r: ln(torch.add(x, r, alpha=2)), "layer_norm"),
    (lambda x, r: (gn(x) + r) * r, "group_norm + add"),
    (lambda x, r: gn(x).relu() + r, "group_norm + relu"),
    (lambda x, r: (y := gn(x)) * y, "group_norm"),
    (lambda x, r: ln(x[:1]) + r, "layer_norm"),
    (lambda x, r: ln(x[:1] + r[:, :1]), "layer_norm"),
    (lambda x, r: ln(x) + (r > 0), "layer_norm"),
    (lambda x, r: ln(x) * r.double(), "layer_norm"),
    (lambda x, r: ln((x + r) / 2), "layer_norm"),
    (lambda x, r: ln(x).bfloat16().float() * r, "layer_norm"),
    (lambda x, r: F.dropout(gn(x), 1.0).sigmoid(), "group_norm"),
]


@pytest.mark.parametrize(("function", "chain"), TRAPS)
def test_traps(fused, function, chain):
    assert fused(function, randn(*IMAGE), randn(*IMAGE)) == [chain]


@pytest.mark.parametrize("other", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("function", [residual_stream, private_sum, spelled_out, added_in_place])
def test_dtypes_are_kept(function, other):
    args = randn(*IMAGE, dtype=torch.bfloat16), randn(*IMAGE, dtype=other)
    got, want = through_backend(function, args)[0](*args), function(*args)
    for ours, theirs in zip(*(r if isinstance(r, tuple) else [r] for r in (got, want)), strict=True):
        assert ours.dtype == theirs.dtype
        agree(ours.bfloat16(), theirs.bfloat16())


def test_autocast_inside_the_graph(fused):
    def function(x, w):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = F.silu(gn(F.linear(x, w)))
            return y.bfloat16(), y.new_ones(())

    assert fused(function, randn(*IMAGE), randn(6, 6)) == ["group_norm + silu"]


def test_a_later_view_finds_torchs_strides(fused):
    def function(x):
        y = F.instance_norm(x).relu() * 2  # contiguous in torch, channels-last from the kernels
        flat = y.view(2, -1)
        flat.add_(1)
        return y + 1, flat

    assert fused(function, channels_last(randn(*IMAGE))) == ["instance_norm + relu"]


def test_channels_last_is_kept_between_ops():
    def function(x, w):
        return F.instance_norm(F.interpolate(F.conv2d(F.instance_norm(x), w), scale_factor=2.0) * 2).view(2, -1)

    args = channels_last(randn(*IMAGE)), randn(4, 4, 1, 1)
    run, layouts = through_backend(function, args)[0], []
    with calls(lambda request: layouts.append(request.tensors["input"].stride(1))):
        agree(run(*args), function(*args))
    assert layouts == [1, 1]


def test_shapes_changed_in_place_are_left(fused):
    def function(x):
        y = ln(x).relu()
        return y.transpose_(0, 1) + 1

    assert fused(function, randn(*IMAGE)) == [] and "shape in place" in fused.report.left[0].outcome


def test_running_statistics_are_left_to_torch(fused):
    def function(x, mean, var):
        return F.batch_norm(x, mean, var, training=True).relu(), F.batch_norm(x, None, None, training=True).relu()

    assert fused(function, randn(*IMAGE), randn(4), randn(4).exp()) == ["batch_norm + relu"]
    assert [entry.outcome for entry in fused.report.left] == ["it updates running statistics"]


def test_layers_only_when_asked(fused):
    def function(x, w, r):
        return F.gelu(F.linear(F.conv2d(x, w, padding=1).relu(), r[0, 0].T @ r[0, 0]) + r)

    args = randn(*IMAGE), randn(4, 4, 3, 3), randn(*IMAGE)
    assert fused(function, *args) == []
    assert fused(function, *args, layers=True) == ["conv2d + relu", "linear + add + gelu"]


def block():
    layers = [nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.ReLU6(inplace=True), nn.MaxPool2d(2), nn.LeakyReLU(0.2)]
    return randomized(nn.Sequential(*layers, nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4), nn.SiLU()))


CHAINS = ["group_norm + hardtanh", "max_pool2d + leaky_relu", "instance_norm + silu"]


def test_patched_and_compiled_compose(fused):
    model, x = block(), channels_last(randn(2, 4, 4, 6))
    want = model(x)
    tritonops.patch(model)
    assert fused(model, x) == CHAINS
    agree(model(x), want, strides=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_add_is_fused_into_a_patched_norm(fused, dtype):
    class Scaled(nn.LayerNorm):
        def forward(self, x):
            return F.layer_norm(x.float(), (6,), self.weight.float(), self.bias.float(), self.eps).to(x.dtype)

    model = Function(lambda x, r: (model.norm(s := x + r), s))
    model.norm = randomized(Scaled(6))
    assert tritonops.patch(model).swapped
    assert fused(model, randn(*IMAGE, dtype=dtype), randn(*IMAGE, dtype=dtype)) == ["add + layer_norm"]


def test_dynamic_shapes_and_floats():
    model, backend = block(), tritonops.Backend(compiler="aot_eager")
    run = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    for shape in [(2, 4, 6, 8), (3, 4, 10, 6)]:
        agree(run(x := randn(*shape)), model(x))
    assert [entry.kind for entry in backend.report.swapped] == CHAINS  # one graph served both
    model[1].eps, model[2].max_val, model[4].negative_slope = 0.5, 0.3, 0.7
    agree(run(x), model(x))


def test_sizes_asked_of_a_step_do_not_part_it_from_the_norm():
    def function(x, r):
        h = x + r
        y = F.layer_norm(h, h.shape[-1:])
        return F.silu(y).flatten().view(y.shape).view(h.size())

    run, report = through_backend(function, (), dynamic=True)
    for shape in [(2, 3, 8), (4, 5, 6)]:
        with calls() as seen:
            agree(run(*(args := (randn(*shape), randn(*shape)))), function(*args))
        assert seen == ["layer_norm"]
    assert report.swapped[0][1:] == ("add + layer_norm + silu", "layer_norm") and len(report.swapped) == 1


def test_a_convolutions_bias_joins_the_norm_or_stays_where_it_was(fused):
    def function(x, w, b):
        return gn(F.conv2d(x, w, b) + F.conv2d(x, w * 2, b)), F.conv2d(x, w, b)

    assert fused(function, randn(*IMAGE), randn(4, 4, 1, 1), randn(4)) == ["add + group_norm"]
    assert fused.report.swapped[0].outcome == "group_norm, with the convolution's bias"


def test_skip_leaves_an_op_also_inside_anothers_chain(fused):
    function, args = FUSED["batch_norm + relu + max_pool2d"], (randn(*IMAGE), randn(*IMAGE))
    assert fused(function, *args, skip=("batch_norm",)) == ["relu + max_pool2d"]
    assert [entry[1:] for entry in fused.report.left] == [("batch_norm", "skip names it")]


@pytest.mark.parametrize("options", [{"replace": "some"}, {"skip": ("BatchNorm2d",)}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must .* got '(some|BatchNorm2d)'"):
        tritonops.Backend(**options)
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        tritonops.rewrite(torch.export.export(Function(gn), (randn(*IMAGE),)), **options)


def test_a_copy_of_a_backend_is_that_backend():
    """transformers deep-copies its `CompileConfig`, with the backend in it, for each request."""
    config, x = {"backend": tritonops.Backend(compiler="eager")}, randn(*IMAGE)
    for each in (config, copy.deepcopy(config), {"backend": copy.copy(config["backend"])}):
        with torch.compiler.set_stance("default" if each is config else "fail_on_recompile"):
            agree(torch.compile(gn, **each)(x), gn(x))
        assert each["backend"] is config["backend"]
    assert len(config["backend"].report.swapped) == 1


def test_graphs_that_need_gradients_are_left():
    model, x = block(), randn(2, 4, 4, 6)
    run, report = through_backend(model, [x])
    with torch.enable_grad(), calls() as seen:
        with pytest.warns(UserWarning, match="needs gradients"):
            got = run(x)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), model[1].weight) for y in (got, model(x))))
    assert not seen and not report.swapped and len(report.left) == 3


def test_inference_mode():
    model, x = block(), randn(2, 4, 4, 6)
    run, report = through_backend(model, [x])
    with torch.inference_mode():
        agree(run(x), model(x))
    assert [entry.kind for entry in report.swapped] == CHAINS


def test_an_op_on_parameters_compiles_and_only_backward_raises():
    weight, x = nn.Parameter(randn(6)), randn(*IMAGE)
    with torch.enable_grad():
        y = torch.compile(lambda x: tritonops.rms_norm(x, (6,), weight), backend="aot_eager", fullgraph=True)(x)
        agree(y, F.rms_norm(x, (6,), weight))
        with pytest.raises(RuntimeError, match=r"tritonops\.rms_norm is forward only"):
            y.sum().backward()


def test_exported_program_is_copied_stays_dynamic_and_saves():
    model, x = block(), randn(3, 4, 4, 6)
    with torch.enable_grad():
        original = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=64)},))
    code = original.graph_module.code
    program, report = tritonops.rewrite(original)
    assert original.graph_module.code == code and "tritonops" not in str(original.graph)
    assert [(entry.name, entry.kind) for entry in report.swapped] == list(zip("136", CHAINS, strict=True))
    torch.export.save(program, buffer := io.BytesIO())
    loaded, x = torch.export.load(io.BytesIO(buffer.getvalue())), randn(5, 4, 4, 6)
    with calls() as seen:
        agree(loaded.module()(x), model(x))
        agree(program.run_decompositions({}).module()(x), model(x))
    assert len(seen) == 6


def test_a_loaded_program_can_be_rewritten():
    model, x = block(), randn(2, 4, 4, 6)
    torch.export.save(torch.export.export(model, (x,)), buffer := io.BytesIO())
    program, report = tritonops.rewrite(torch.export.load(io.BytesIO(buffer.getvalue())))
    agree(program.module()(x), model(x))
    assert [entry.kind for entry in report.swapped] == CHAINS
    with pytest.raises(TypeError, match=r"torch\.export\.export returns, got a Sequential"):
        tritonops.rewrite(model)


def test_hands_over_to_inductor_with_mode_and_options():
    model, x, backend, layouts = block(), randn(2, 4, 4, 6), tritonops.Backend(replace="all"), []
    run = torch.compile(model, backend=backend, options={"epilogue_fusion": False})
    with calls(lambda request: layouts.append(request.tensors["input"].stride(1))):
        agree(run(x), model(x), strides=True)
    assert [entry.kind for entry in backend.report.swapped] == CHAINS and layouts == [1, 1, 1]
    agree(torch.compile(ln, backend=backend, mode="max-autotune-no-cudagraphs")(x), ln(x))
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(gn, backend=backend, options={"no_such_option": 1})(x)


@pytest.mark.gpu
def test_cuda_graphs():
    model = block()
    backend = tritonops.Backend(replace="all")
    run = torch.compile(model, backend=backend, mode="reduce-overhead")
    for _ in range(4):
        agree(run(x := randn(2, 4, 4, 6)), model(x))
    assert [entry.kind for entry in backend.report.swapped] == CHAINS


@pytest.mark.exhaustive
def test_freezing_and_aot_inductor(tmp_path):
    model, x = block(), randn(2, 4, 4, 6)
    run = torch.compile(model, backend=tritonops.Backend(replace="all"), options={"freezing": True})
    with calls() as seen:
        agree(run(x), model(x))
    program, _ = tritonops.rewrite(torch.export.export(model, (x,)))
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    with calls() as packaged:
        agree(torch._inductor.aoti_load_package(package)(x), model(x))
    assert seen == packaged == ["group_norm", "max_pool2d", "instance_norm"]


def test_found_by_name():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="tritonops"):
        pytest.skip("tritonops is not installed, so it has no entry point")
    x, before = randn(*IMAGE), len(tritonops.backend.report.left)
    agree(torch.compile(lambda x: F.silu(gn(x)), backend="tritonops")(x), F.silu(gn(x)))
    assert [entry.kind for entry in tritonops.backend.report.left[before:]] == ["group_norm"]


def test_sizes_that_depend_on_data():
    def function(x):
        y = F.instance_norm(x)
        picked = x[x[:, 0, 0, 0].abs() > 0]
        return torch.cat([y, picked]).sum(0), ln(picked).sum(0)

    x = channels_last(randn(*IMAGE))
    run, report = through_backend(function, [x])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        agree(run(x), function(x))
    assert [entry.outcome for entry in (*report.swapped, *report.left)] == ["instance_norm", "a size depends on data"]
