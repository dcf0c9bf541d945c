"""The servers' kernels as rivals: the real ones where they are installed, and stand-ins with their signatures."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from tritonops.bench._cases import implementations, servers
from tritonops.bench._cases.eager import NotApplicable
from tritonops.bench._cases.shrink import shrink
from tritonops.bench._judging.accuracy import Judge

from tritonops._integration.operator import OPERATORS
from tritonops._tuning import workloads

BOTH = ["rms_llama_prefill_add", "q_llama_static_add"]
ONLY_VLLM = ["q_llama70b_token", "q_llama_int8_decode", "q_deepseek_block128", "gated_mamba2", "gated_qwen3_next"]
ONLY_VLLM += ["gated_nemotron_groups", "rope_qwen3_next_partial", "rope_qwen3_packed", "rope_flux"]
PAIRS = [*(("vllm", name) for name in BOTH + ONLY_VLLM), *(("flashinfer", name) for name in BOTH)]


def shipped(name):
    return workloads.load(pattern=f"^{name}$")[0]


def normed(x, weight, eps, residual=None):
    x = x if residual is None else residual.add_(x)
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)


def static(out, y, scale):
    out.copy_((y / scale).clamp(-448, 448))


def per_block(input, weight, epsilon, quant_dtype, group_size, scale_ub=None, residual=None):
    y = normed(input, weight, epsilon, residual).view(len(input), -1, group_size[1])
    scales = y.abs().amax(-1) / (127 if quant_dtype == torch.int8 else 448)
    q = (y / scales[..., None]).view_as(input)
    return (q.round() if quant_dtype == torch.int8 else q).to(quant_dtype), scales


def per_token(input, weight, epsilon, quant_dtype, scale_ub=None, residual=None):
    return per_block(input, weight, epsilon, quant_dtype, [1, len(weight)], scale_ub, residual)


def fused_add(input, residual, weight, eps):
    input.copy_(normed(input, weight, eps, residual))


def fused_add_static(out, input, residual, weight, scale, eps):
    static(out, normed(input, weight, eps, residual), scale)


def gated(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    before, after = (1, F.silu(z.float())) if norm_before_gate else (F.silu(z.float()), 1)
    groups = (x.float() * before).unflatten(-1, (-1, group_size or len(weight)))
    return (F.rms_norm(groups, groups.shape[-1:], None, eps).flatten(-2) * weight * after).to(x.dtype)


def qk_norm_rope(qkv, heads_q, heads_k, heads_v, head_dim, eps, q_weight, k_weight, cos_sin_cache, is_neox, positions):
    assert qkv.is_contiguous()
    q, k, _ = qkv.view(len(qkv), -1, head_dim).split([heads_q, heads_k, heads_v], 1)
    turn, size = torch.complex(*cos_sin_cache[positions, None].float().chunk(2, -1)), cos_sin_cache.shape[1]
    for heads, weight in ((q, q_weight), (k, k_weight)):
        y = normed(heads, weight, eps)
        a, b = y[..., :size].chunk(2, -1) if is_neox else (y[..., :size:2], y[..., 1:size:2])
        pairs = torch.complex(a, b) * turn
        a[:], b[:] = pairs.real, pairs.imag
        heads.copy_(y)


@pytest.fixture
def stand_ins(monkeypatch):
    modules = {
        "vllm._custom_ops": {
            "fused_add_rms_norm": fused_add,
            "rms_norm_per_block_quant": per_block,
            "rms_norm_dynamic_per_token_quant": per_token,
            "fused_qk_norm_rope": qk_norm_rope,
        },
        "vllm.model_executor.layers.mamba.ops.layernorm_gated": {"rms_norm_gated": gated},
        "flashinfer.norm": {
            "rmsnorm": None,
            "fused_add_rmsnorm": fused_add,
            "fused_add_rmsnorm_quant": fused_add_static,
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    monkeypatch.setattr(torch.ops._C, "fused_add_rms_norm_static_fp8_quant", fused_add_static, raising=False)


def check(server, workload, device):
    arguments = workload.arguments(device)
    before = {name: value.clone() for name, value in arguments.items() if torch.is_tensor(value)}
    function, own = implementations.build(server, workload), implementations.arguments_for(server, workload, arguments)
    request = OPERATORS[workload.op].definition.request((), {name: own[name] for name in arguments})
    assert Judge(request).check(lambda: function(**own), rival=True).status in ("ok", "rounded")
    assert all(torch.equal(tensor, arguments[name]) for name, tensor in before.items())


@pytest.mark.parametrize(("server", "name"), PAIRS)
def test_a_servers_kernel_is_given_the_same_call_and_its_own_tensors(stand_ins, server, name):
    check(server, shrink(shipped(name), "resident"), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(("server", "name"), PAIRS)
def test_the_real_kernels(server, name):
    pytest.importorskip(servers.PACKAGES[server])
    check(server, shipped(name), "cuda")


@pytest.mark.parametrize("server", servers.PACKAGES)
@pytest.mark.parametrize("name", ["q_deepseek_decode", "q_flux_adaln", "ln_vit_b16", "rms_gemma3_sandwich"])
def test_a_call_that_no_one_kernel_computes_has_no_time(server, name):
    with pytest.raises(NotApplicable, match="has no kernel"):
        implementations.build(server, shipped(name))
