"""Makes a workload small enough for Triton's interpreter, and keeps what decides its code path.

No op is known here by name. Sizes are halved one at a time, and the op's own validation says which steps are legal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tritonops._core.target import DEFAULT
from tritonops._runtime.planning import Request
from tritonops._tuning.workloads import TensorSpec, Workload

_SIZE_ARGUMENTS = ("normalized_shape", "groups", "num_groups", "output_size")
_SMALL = 12  # a size that is left alone: below it, every window would touch an edge

Shape = tuple[int, ...]


def shrink(workload: Workload, algorithm: str) -> Workload:
    """With the same dtypes, layouts and fusions. The model's own sizes, and then `algorithm`, go only if they must."""
    fixed = workload.request().problem.sizes.fixed

    def has_algorithm(request: Request) -> bool:
        return any(config.algorithm == algorithm for config in request.candidates())

    workload = _descend(workload, 1 << 14, lambda r: r.problem.sizes.fixed == fixed and has_algorithm(r))
    workload = _descend(workload, 1 << 16, has_algorithm)
    return _descend(workload, 1 << 20, lambda request: True)


def in_miniature(workload: Workload, device: str = "meta") -> Request:
    """A shrunken workload's call, on a GPU whose L2 has shrunk too: it is cut into slabs only if it overflows that."""
    return workload.request(device, replace(DEFAULT, l2_bytes=workload.request().bytes_moved()))


def elements(workload: Workload) -> int:
    """Of the largest operand or result."""
    request = workload.request()
    return max(max(view.span, view.numel) for view in (*request.given.values(), *request.results))


def _descend(workload: Workload, limit: int, accepts: Callable[[Request], bool]) -> Workload:
    """Until no tensor has more than `limit` elements, or no step is left."""
    while elements(workload) > limit:
        for smaller in _steps(workload):
            try:
                request = in_miniature(smaller)
                if not request.is_empty and accepts(request):
                    break
            except (ValueError, RuntimeError, IndexError):
                continue
        else:
            return workload
        workload = smaller
    return workload


def _steps(workload: Workload) -> Iterator[Workload]:
    """The batch first, then the largest size: in the input's dim alone, or else wherever it occurs."""
    shape = workload.input.shape
    if shape and shape[0] > 2:
        yield _along(workload, 0, _halved(shape[0]))
    tensors = [workload.input, *(spec for spec in workload.args.values() if isinstance(spec, TensorSpec))]
    for size in sorted({n for spec in tensors for n in spec.shape if n > _SMALL}, reverse=True):
        yield from (_along(workload, dim, _halved(size)) for dim in range(len(shape)) if shape[dim] == size)
        yield _everywhere(workload, size, _halved(size))


def _halved(size: int) -> int:
    """Keeps the remainder by 16, which decides how wide the loads can be, or at least that by 2."""
    return size - size // 32 * 16 if size >= 32 else size - max(1, size // 4 * 2)


def _along(workload: Workload, dim: int, size: int) -> Workload:
    """In the input, and in each tensor of its rank that has its size there."""
    old = workload.input.shape

    def resized(shape: Shape) -> Shape:
        follows = len(shape) == len(old) and shape[dim] == old[dim]
        return (*shape[:dim], size, *shape[dim + 1 :]) if follows else shape

    return _reshaped(workload, resized)


def _everywhere(workload: Workload, old: int, new: int) -> Workload:
    def resized(shape: Shape) -> Shape:
        return tuple(new if n == old else n for n in shape)

    sizes = {
        name: resized(value) if isinstance(value, tuple) else resized((value,))[0]
        for name, value in workload.args.items()
        if name in _SIZE_ARGUMENTS
    }
    return _reshaped(replace(workload, args={**workload.args, **sizes}), resized)


def _reshaped(workload: Workload, resized: Callable[[Shape], Shape]) -> Workload:
    def change(spec: TensorSpec) -> TensorSpec:
        shape = resized(spec.shape)
        return replace(spec, shape=shape, strides=spec.strides and _restrided(spec.shape, spec.strides, shape))

    args = {name: change(value) if isinstance(value, TensorSpec) else value for name, value in workload.args.items()}
    return replace(workload, input=change(workload.input), args=args)


def _restrided(shape: Shape, strides: Shape, new_shape: Shape) -> Shape:
    """The same order of dims in memory, and gaps where there were gaps. Broadcast dims stay so."""
    new_strides, old_extent, new_extent = list(strides), 1, 1
    for dim in sorted((d for d in range(len(shape)) if strides[d]), key=lambda d: (strides[d], shape[d])):
        gap = max(0, strides[dim] - old_extent)
        new_strides[dim] = new_extent + (gap if gap < 32 else 16 + gap % 16)
        old_extent, new_extent = strides[dim] * shape[dim], new_strides[dim] * new_shape[dim]
    return tuple(new_strides)
