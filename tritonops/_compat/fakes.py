"""Tensors that have a device, a dtype and strides, but no data."""

from __future__ import annotations

from torch._subclasses import fake_tensor

# Meta tensors are public, but know neither autocast nor the layouts that each device's kernels give.
FakeTensorMode = fake_tensor.FakeTensorMode
is_fake = fake_tensor.is_fake  # also inside the wrappers that a trace puts around one
