"""docs/replaces.md, row by row: each system's own formula, written out in NumPy, against the call that replaces it."""

import itertools
import math

import numpy as np
import pytest
import torch
from support import DEVICE, assert_close

import tritonops as ops


def normal(*shape):
    """Float64 for the formulas, but values that float32 holds exactly."""
    return torch.randn(shape).double().numpy()


def on(array):
    return None if array is None else torch.from_numpy(array).to(DEVICE, torch.float32)


def same(got, want):
    assert_close(got, torch.from_numpy(np.ascontiguousarray(want)))


def by_channel(values):
    return values[:, None, None]


class TestOpenCVMeanAndVariance:
    """Its kernels see the input as rows, and take the variance from a raw sum of squares."""

    @staticmethod
    def statistics(rows, eps):
        mean, squares = rows.mean(1, keepdims=True), (rows**2).sum(1, keepdims=True)
        return mean, squares, 1 / np.sqrt(squares / rows.shape[1] - mean**2 + eps)

    def normalized(self, x, rows, eps):
        mean, _, scale = self.statistics(x.reshape(rows, -1), eps)
        return ((x.reshape(rows, -1) - mean) * scale).reshape(x.shape)

    def test_kernel_by_kernel(self):
        x, gamma, beta = normal(6, 20), normal(20), normal(20)
        m, q, r = self.statistics(x, 0.1)
        mean, var = ops.moments(on(x), [1], keepdim=True)
        same(mean, m)
        same(20 * (var + mean**2), q)
        same((var + 0.1).rsqrt(), r)
        same(ops.standardize(on(x), mean), x - m)
        same(ops.standardize(on(x), mean, var, eps=0.1), (x - m) * r)
        same(ops.standardize(on(x), mean, weight=on(r)), (x - m) * r)
        same(ops.standardize(on(x), mean, var, on(gamma), on(beta), 0.1), (x - m) * (gamma * r) + beta)

    def test_layers(self):
        x, gamma, beta, wide = normal(2, 6, 3, 5), normal(6), normal(6), normal(3, 5)
        same(ops.mean_variance_norm(on(x), [2, 3]), self.normalized(x, 12, 1e-9))
        same(ops.mean_variance_norm(on(x), [1, 2, 3]), self.normalized(x, 2, 1e-9))
        same(ops.mean_variance_norm(on(x), [2, 3], normalize_variance=False), x - x.mean((2, 3), keepdims=True))
        same(ops.layer_norm(on(x), (3, 5), on(wide), eps=0.1), self.normalized(x, 12, 0.1) * wide)
        for rows, got in (
            (12, ops.instance_norm(on(x), weight=on(gamma), bias=on(beta), eps=0.1)),
            (4, ops.group_norm(on(x), 2, on(gamma), on(beta), 0.1)),
        ):
            same(got, self.normalized(x, rows, 0.1) * by_channel(gamma) + by_channel(beta))

    def test_eps_outside_the_root(self):
        x = normal(2, 3, 4, 5)
        want = (x - x.mean((0, 2, 3), keepdims=True)) / (x.std((0, 2, 3), keepdims=True) + 0.1)
        same(ops.mean_variance_norm(on(x), [0, 2, 3], 0.1, eps_inside_sqrt=False), want)

    def test_a_large_mean_does_not_cancel(self):
        x = (normal(4, 512) + 3000).astype(np.float32)
        want = torch.from_numpy(self.normalized(x.astype(np.float64), 4, 1e-5))
        with np.errstate(invalid="ignore"):
            assert not np.allclose(self.normalized(x, 4, np.float32(1e-5)), want, atol=0.1)
        assert_close(ops.layer_norm(on(x), (512,)), want, 1e-3)

    def test_one_pixel_keeps_its_values_and_bias(self):
        x, gamma, beta = normal(2, 6, 1, 1), normal(6), normal(6)
        want = self.normalized(x, 4, 0.1) * by_channel(gamma) + by_channel(beta)
        same(ops.group_norm(on(x), 2, on(gamma), on(beta), 0.1), want)
        same(ops.layer_norm(on(x), (1,), bias=on(beta[:1])), np.full_like(x, beta[0]))


def vulkan_pool(x, k, s, pad, outputs, padded_area=True):
    """The maximum, its place in the plane, and the average."""
    height, width = x.shape[-2:]
    results = np.zeros((3, *x.shape[:-2], *outputs))
    for i, j in np.ndindex(*outputs):
        top, left = i * s - pad[0], j * s - pad[1]
        bottom, right = min(top + k, height + pad[0]), min(left + k, width + pad[1])
        rows, columns = range(max(top, 0), min(bottom, height)), range(max(left, 0), min(right, width))
        places = np.array([h * width + w for h, w in itertools.product(rows, columns)])
        taps = x.reshape(*x.shape[:-2], -1)[..., places]
        area = (bottom - top) * (right - left) if padded_area else len(places)
        results[..., i, j] = taps.max(-1), places[taps.argmax(-1)], taps.sum(-1) / area
    return results


class TestOpenCVPooling:
    @pytest.mark.parametrize(("k", "s", "p"), [(3, 2, 1), (2, 2, 1), (3, 2, 0)])
    @pytest.mark.parametrize("padded_area", [True, False])
    def test_caffe_mode(self, k, s, p, padded_area):
        x = normal(1, 2, 5, 8).round()  # with ties
        outputs = [math.ceil((n + 2 * p - k) / s) + 1 for n in (5, 8)]
        outputs = [o - ((o - 1) * s >= n + p) for o, n in zip(outputs, (5, 8), strict=True)]
        largest, mask, average = vulkan_pool(x, k, s, (p, p), outputs, padded_area)
        values, indices = ops.max_pool2d(on(x), k, s, p, ceil_mode=True, return_indices=True)
        same(values, largest)
        same(indices, mask)
        same(ops.avg_pool2d(on(x), k, s, p, ceil_mode=True, count_include_pad=padded_area), average)

    def test_valid_mode(self):
        x = normal(1, 2, 5, 8)
        largest, _, average = vulkan_pool(x, 3, 2, (0, 0), [math.ceil((n - 2) / 2) for n in (5, 8)])
        same(ops.max_pool2d(on(x), 3, 2, "valid"), largest)
        same(ops.avg_pool2d(on(x), 3, 2, "valid"), average)

    @pytest.mark.parametrize(("k", "s"), [(3, 2), (4, 1), (5, 2), (2, 3)])
    def test_same_mode(self, k, s):
        x = normal(1, 2, 7, 8)
        pad, outputs = [max(0, (k - 1 - (n - 1) % s) // 2) for n in (7, 8)], [math.ceil(n / s) for n in (7, 8)]
        largest, _, unpadded = vulkan_pool(x, k, s, pad, outputs, padded_area=False)
        same(ops.max_pool2d(on(x), k, s, "same"), largest)
        same(ops.avg_pool2d(on(x), k, s, "same", count_include_pad=False), unpadded)
        # The padded area leaves out an odd cell at the end, as torch leaves out what ceil_mode overhangs.
        if s > 1:
            same(ops.avg_pool2d(on(x), k, s, pad, ceil_mode=True), vulkan_pool(x, k, s, pad, outputs)[2])

    def test_nan_wins_and_an_all_infinite_window_has_a_place(self):
        x = np.array([[[[1, math.nan, -math.inf, -math.inf]]]])
        values, indices = ops.max_pool2d(on(x), (1, 2), return_indices=True)
        same(values, np.array([[[[math.nan, -math.inf]]]]))
        assert indices.flatten().tolist() == [1, 2]


class TestArm:
    @pytest.mark.parametrize(
        ("activation", "formula"),
        [
            (None, lambda t: t),
            ("relu", lambda t: np.maximum(0, t)),
            (("clamp", 0, 0.8), lambda t: np.minimum(0.8, np.maximum(0, t))),
            (("clamp", -0.3, 0.8), lambda t: np.minimum(0.8, np.maximum(-0.3, t))),
        ],
    )
    @pytest.mark.parametrize(("has_gamma", "has_beta"), [(True, True), (True, False), (False, True)])
    def test_batch_normalization_in_place(self, activation, formula, has_gamma, has_beta):
        x, mean, var = normal(2, 4, 3, 5), normal(4), abs(normal(4))
        gamma, beta = normal(4) if has_gamma else None, normal(4) if has_beta else None
        t = (x - by_channel(mean)) / np.sqrt(by_channel(var) + 1e-3)
        t = t * (by_channel(gamma) if has_gamma else 1) + (by_channel(beta) if has_beta else 0)
        nhwc = on(np.ascontiguousarray(x.transpose(0, 2, 3, 1)))
        for y in (on(x), nhwc.permute(0, 3, 1, 2)):
            ops.batch_norm(y, on(mean), on(var), on(gamma), on(beta), eps=1e-3, activation=activation, out=y)
            same(y, formula(t))

    def test_fuse_batch_normalization(self):
        weight, bias, mean, var, gamma, beta = normal(4, 2, 3, 3), normal(4), normal(4), abs(normal(4)), *normal(2, 4)
        t, norm = gamma / np.sqrt(var + 1e-3), (*map(on, (mean, var, gamma, beta)), 1e-3)
        folded, shift = ops.fold_batch_norm(on(weight), on(bias), *norm)
        same(folded, weight * t[:, None, None, None])
        same(shift, (bias - mean) * t + beta)
        nhwc_depthwise = normal(3, 3, 4)
        folded, shift = ops.fold_batch_norm(on(nhwc_depthwise).permute(2, 0, 1)[:, None], None, *norm)
        same(folded[:, 0].permute(1, 2, 0), nhwc_depthwise * t)
        same(shift, beta - mean * t)

    @pytest.mark.parametrize(("region", "axes"), [("channels", [1]), ("width", [3]), ("plane", [2, 3])])
    @pytest.mark.parametrize("scaled", [True, False])
    @pytest.mark.parametrize("n", [3, 9])
    def test_normalization_layer(self, region, axes, scaled, n):
        x = normal(1, 6, 5, 10)
        want = local_response(x, axes, n // 2, n // 2, 0.7 / n ** len(axes) if scaled else 0.7, 0.5, 2)
        same(ops.local_response_norm(on(x), n, 0.7, 0.5, 2, region=region, scaled=scaled), want)

    def test_half_precision_squares_do_not_overflow(self):
        x = np.full((1, 6, 1, 1), 300.0)
        same(ops.local_response_norm(on(x).half(), 5, beta=0.5), local_response(x, [1], 2, 2, 1e-4 / 5, 0.5, 1))


def local_response(x, axes, below, above, coefficient, beta, kappa):
    y = np.empty_like(x)
    for index in np.ndindex(*x.shape):
        window = tuple(slice(max(0, i - below), i + above + 1) if d in axes else i for d, i in enumerate(index))
        y[index] = x[index] / (kappa + coefficient * (x[window] ** 2).sum()) ** beta
    return y


def test_other_runtimes_lrn_windows():
    x = normal(1, 7, 2, 9)
    same(ops.local_response_norm(on(x), 4, 0.7, before=(4 - 1) // 2), local_response(x, [1], 1, 2, 0.7 / 4, 0.75, 1))
    radius = ops.local_response_norm(on(x).movedim(-1, 1), 2 * 2 + 1, 0.7, 0.5, 3, scaled=False).movedim(1, -1)
    same(radius, local_response(x, [3], 2, 2, 0.7, 0.5, 3))


def from_hwc(image):
    return on(image).permute(2, 0, 1)[None]


def to_hwc(result):
    assert result.is_contiguous(memory_format=torch.channels_last)
    return result[0].permute(1, 2, 0)


def netkit_windows(x, kernel, stride, pads, reduce):
    """`reduce` takes a window's taps inside the image, and where in the kernel those lie."""
    rows = []
    (top, bottom), (left, right) = pads
    for i in range(-top, x.shape[0] + bottom - kernel[0] + 1, stride):
        rows.append([])
        for j in range(-left, x.shape[1] + right - kernel[1] + 1, stride):
            taps = [(a, b) for a, b in np.ndindex(*kernel) if 0 <= i + a < x.shape[0] and 0 <= j + b < x.shape[1]]
            a, b = np.array(taps, int).reshape(-1, 2).T
            rows[-1].append(reduce(x[i + a, j + b], a, b))
    return np.array(rows)


class TestNetkit:
    PADS = ((1, 2), (0, 1))

    def test_arithmetic(self):
        a, b, c = normal(4, 5), normal(4, 5), normal(5, 3)
        same(ops.mul(on(a), on(b)), a * b)
        same(ops.mul(on(a), 0.25), a * 0.25)
        same(ops.add(on(a), on(b)), a + b)
        same(ops.matmul(on(a), on(c)), a @ c)

    @pytest.mark.parametrize(
        ("activation", "formula"),
        [
            ("relu", lambda x: np.where(x > 0, x, 0)),
            ("relu6", lambda x: np.clip(x, 0, 6)),
            (("leaky_relu", 0.1), lambda x: np.where(x > 0, x, 0.1 * x)),
            ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
            ("tanh", np.tanh),
            ("gelu_tanh", lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        ],
    )
    def test_activations_alone_and_in_fully_connected(self, activation, formula):
        x, weight, bias = normal(3, 8) * 4, normal(5, 8) / 4, normal(1, 5)
        same(ops.activate(on(x), activation), formula(x))
        same(ops.linear(on(x), on(weight), on(bias).flatten(), activation=activation), formula(x @ weight.T + bias))

    def test_relu_keeps_nan(self):
        assert ops.activate(on(np.array([math.nan])), "relu").isnan().all()

    def test_softmax_spans_the_tensor(self):
        x = normal(3, 4)
        same(ops.softmax(on(x).flatten(), 0).view(3, 4), np.exp(x - x.max()) / np.exp(x - x.max()).sum())

    def test_norms(self):
        x, scale, bias = normal(4, 5, 6), normal(6), normal(6)
        g = np.sqrt((x**2).sum((0, 1)))
        grn = scale * x * g / (g.mean() + 1e-6) + bias + x
        same(to_hwc(ops.global_response_norm(from_hwc(x), on(scale), on(bias))), grn)
        normalized = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-6)
        same(to_hwc(ops.channel_layer_norm(from_hwc(x), on(scale), on(bias))), normalized * scale + bias)
        same(ops.standardize(on(x), weight=on(scale), bias=on(bias)), x * scale + bias)

    @pytest.mark.parametrize(("k", "stride"), [(3, 2), (1, 1)])
    def test_conv2d(self, k, stride):
        x, weight, bias = normal(5, 6, 3), normal(4, k, k, 3), normal(4)
        want = netkit_windows(x, (k, k), stride, self.PADS, lambda taps, a, b: (weight[:, a, b] * taps).sum((1, 2)))
        for filters in (on(weight).permute(0, 3, 1, 2), on(weight.transpose(1, 2, 3, 0).copy()).permute(3, 2, 0, 1)):
            got = ops.conv2d(from_hwc(x), filters, on(bias), stride, self.PADS, activation="relu")
            same(to_hwc(got), np.maximum(want + bias, 0))

    def test_depthwise_conv2d(self):
        x, weight, bias = normal(5, 6, 4), normal(4, 3, 2), normal(4)
        want = netkit_windows(x, (3, 2), 2, self.PADS, lambda taps, a, b: (weight[:, a, b].T * taps).sum(0))
        same(to_hwc(ops.conv2d(from_hwc(x), on(weight)[:, None], on(bias), 2, self.PADS, groups=4)), want + bias)

    def test_pooling(self):
        x, pads = normal(5, 6, 4) * 4, ((1, 2), (0, 1))
        largest = netkit_windows(x, (3, 3), 2, pads, lambda taps, a, b: taps.max(0))
        same(to_hwc(ops.max_pool2d(from_hwc(x), 3, 2, pads, activation="relu6")), np.clip(largest, 0, 6))
        pads = ((3, 0), (0, 1))  # the first row of windows is empty
        average = netkit_windows(x, (3, 3), 2, pads, lambda taps, a, b: taps.sum(0) / max(1, len(taps)))
        same(to_hwc(ops.avg_pool2d(from_hwc(x), 3, 2, pads, count_include_pad=False)), average)
        assert (ops.max_pool2d(from_hwc(x), 3, 2, pads)[0, :, 0] == -math.inf).all()
