"""Local response normalization, beyond the case table: its powers, its refusals, and what it reads."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, call, channels_last, check, randn, run

import tritonops


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 9])
def test_windows_lie_where_torchs_do(size):
    x = randn(2, 8, 3, 2)
    for layout in (x, channels_last(x)):
        (got,) = run(call("local_response_norm", layout, size, 0.9).copy())
        assert_close(got, F.local_response_norm(x.double(), size, 0.9))


@pytest.mark.parametrize("beta", [0, 0.5, 0.75, 1, 2, 3, -1, 0.3, -0.75])
@pytest.mark.parametrize("k", [1.0, 0.0, -3.0])
def test_powers_of_zero_negative_and_infinite_bases(beta, k):
    x = torch.tensor([0, 0, 0, 0.5, -1, 0, 0, 4, -2, 1, math.inf, 1, 1, math.nan]).reshape(1, -1, 1)
    check(call("local_response_norm", x, 3, 1.0, beta, k, scaled=False))


def test_a_known_value():
    x = torch.tensor([1.0, 2.0, 3.0], device=DEVICE).reshape(1, 3, 1)
    below = tritonops.local_response_norm(x, 2, 2.0, 1.0, 0.0)
    above = tritonops.local_response_norm(x, 2, 2.0, 1.0, 0.0, before=0)
    assert_close(below.flatten(), torch.tensor([1 / 1, 2 / 5, 3 / 13]))
    assert_close(above.flatten(), torch.tensor([1 / 5, 2 / 13, 3 / 9]))


@pytest.mark.parametrize("region", ["channels", "width", "plane"])
@pytest.mark.parametrize("size", [5, 41])
def test_one_launch_and_no_scratch(region, size):
    x = torch.empty(32, 96, 55, 55, dtype=torch.half, device="meta")
    for layout in (x, channels_last(x)):
        request = call("local_response_norm", layout, size, region=region).request()
        for schedule in map(request.schedule, request.candidates()):
            assert (len(schedule.launches), schedule.scratch_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((2, 3), {}, ValueError, r"3 dimensions.*\(2, 3\)"),
        ((2, 3, 4), {"size": 0}, RuntimeError, "size.*0"),
        ((2, 3, 4), {"size": 2.5}, TypeError, r"size.*2\.5"),
        ((2, 3, 4), {"before": 3}, ValueError, "before.*3"),
        ((2, 3, 4), {"before": -1}, ValueError, "before.*-1"),
        ((2, 3, 4), {"region": "height"}, ValueError, "region.*'height'"),
    ],
)
def test_refusals(shape, options, error, message):
    with pytest.raises(error, match=message):
        tritonops.local_response_norm(torch.ones(shape, device=DEVICE), **{"size": 3} | options)


def test_in_place_is_refused():
    """Other programs still need the neighbours that a result would overwrite."""
    x = torch.ones(2, 3, 4, device=DEVICE)
    with pytest.raises(RuntimeError, match="shares memory"):
        tritonops.local_response_norm(x, 3, out=x)
