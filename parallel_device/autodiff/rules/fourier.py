"""Derivatives of numpy.fft. Four transforms have rules, and the others are written with those."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from collectives.backend import Array, Shape, along
from parallel_device.autodiff.primitives import (
    Shapes,
    Value,
    apply_like,
    length_of,
    per_device,
    shapes_of,
)
from parallel_device.autodiff.rules.movement import resize_to
from parallel_device.autodiff.rules.table import Pullbacks, composite, conj, rule
from parallel_device.core.op import primitive
from parallel_device.core.types import Axis

Norm = Literal["backward", "ortho", "forward", None]
Transform = Callable[..., Value]

OPPOSITE: dict[Norm, Norm] = {
    None: "forward",
    "backward": "forward",
    "forward": "backward",
    "ortho": "ortho",
}


def _length(shape: Shape, axis: int, n: int | None = None) -> int:
    return shape[axis] if n is None else int(n)


def _fitted(g: Value, shapes: Shapes, axis: int) -> Value:
    """Undo the padding or cutting of an argument."""
    return resize_to(g, axis, per_device(g, _length, shapes, axis))


def _complex_back(g: Value, transform: Transform, shapes: Shapes, axis: int, norm: Norm) -> Value:
    """Its matrix is symmetric."""
    return _fitted(transform(g, None, axis, norm), shapes, axis)


@rule("fft.fft", linear=True)
def _fft(out: Value, a: Value, n: object = None, axis: int = -1, norm: Norm = None) -> Pullbacks:
    return [(_complex_back, np.fft.fft, shapes_of(a), axis, norm)]


@rule("fft.ifft", linear=True)
def _ifft(out: Value, a: Value, n: object = None, axis: int = -1, norm: Norm = None) -> Pullbacks:
    return [(_complex_back, np.fft.ifft, shapes_of(a), axis, norm)]


def _rfft_back(g: Value, shapes: Shapes, n: object, axis: int, norm: Norm) -> Value:
    whole = np.fft.fft(g, per_device(g, _length, shapes, axis, n), axis, norm)
    return _fitted(whole.real, shapes, axis)


@rule("fft.rfft", linear=True)
def _rfft(out: Value, a: Value, n: object = None, axis: int = -1, norm: Norm = None) -> Pullbacks:
    return [(_rfft_back, shapes_of(a), n, axis, norm)]


@primitive(no_alias=True)
def _doubled(half: Array, axis: int, n: int) -> Array:
    """Half a spectrum of length n, with each term twice that stands for its mirror image too."""
    result = half.copy()
    result[along(axis % half.ndim, 1, (n + 1) // 2)] *= 2
    return result


def _double(g: Value, axis: int, n: object) -> Value:
    return apply_like(g, _doubled, g, axis, n)


rule(_doubled, linear=True)(lambda out, half, axis, n: [(_double, axis, n)])


def _irfft_back(g: Value, shapes: Shapes, axis: int, norm: Norm) -> Value:
    half = conj(np.fft.rfft(g, None, axis, OPPOSITE[norm]))
    return _fitted(_double(half, axis, length_of(g, axis)), shapes, axis)


@rule("fft.irfft", linear=True)
def _irfft(out: Value, a: Value, n: object = None, axis: int = -1, norm: Norm = None) -> Pullbacks:
    return [(_irfft_back, shapes_of(a), axis, norm)]


@composite("fft.hfft")
def _hfft(a: Value, n: int | None = None, axis: int = -1, norm: Norm = None) -> Value:
    return np.fft.irfft(conj(a), n, axis, OPPOSITE.get(norm, norm))


@composite("fft.ihfft")
def _ihfft(a: Value, n: int | None = None, axis: int = -1, norm: Norm = None) -> Value:
    return conj(np.fft.rfft(a, n, axis, OPPOSITE.get(norm, norm)))


def _declare_many(name: str, last: Transform, others: Transform) -> None:
    """The transform over several axes, which takes them in NumPy's order."""

    def over_axes(
        a: Value,
        s: Sequence[Any] | None = None,
        axes: Sequence[int] | None = None,
        norm: Norm = None,
    ) -> Value:
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        if s is not None and len(s) != len(axes):
            raise ValueError("Shape and axes have different lengths.")
        sizes = [None] * len(axes) if s is None else s
        steps: list[list[Any]] = [
            [others, a.shape[axis] if n == -1 else n, axis] for n, axis in zip(sizes, axes)
        ]
        if steps or last is not others:
            steps[-1][0] = last
        for transform, n, axis in steps if last is np.fft.irfft else reversed(steps):
            a = transform(a, n, axis, norm)
        return a

    composite(f"fft.{name}n")(over_axes)
    composite(f"fft.{name}2")(
        lambda a, s=None, axes=(-2, -1), norm=None: over_axes(a, s, axes, norm)
    )


_declare_many("fft", np.fft.fft, np.fft.fft)
_declare_many("ifft", np.fft.ifft, np.fft.ifft)
_declare_many("rfft", np.fft.rfft, np.fft.fft)
_declare_many("irfft", np.fft.irfft, np.fft.ifft)


@rule("fft.fftshift", linear=True)
def _fftshift(out: Value, x: Value, axes: Axis = None) -> Pullbacks:
    return [(np.fft.ifftshift, axes)]


@rule("fft.ifftshift", linear=True)
def _ifftshift(out: Value, x: Value, axes: Axis = None) -> Pullbacks:
    return [(np.fft.fftshift, axes)]
