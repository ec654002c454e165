"""Derivatives of matrix decompositions, and of the solvers that rest on them.

The pullbacks here take and give gradients (see `by_gradients`). A loss that depends on what a
decomposition leaves open, such as the phase of a complex vector, has no gradient, and is refused.
"""

from typing import Any

import numpy as np

from parallel_device.autodiff.primitives import Shapes, Value, per_device, shapes_of
from parallel_device.autodiff.rules.movement import resize_to
from parallel_device.autodiff.rules.table import (
    Pullbacks,
    adjoint,
    by_gradients,
    composite,
    conj,
    operand,
    refuse_if,
    rule,
    unsupported,
)

TIED = 16  # roundings: values that are closer than this can't be told apart


def _largest(x: Value) -> Value:
    """At least the largest magnitude in each matrix."""
    return np.abs(x).sum((-2, -1), keepdims=True)


def _is_more_than_rounding(x: Value, scale: Value) -> Value:
    return np.abs(x) > np.sqrt(np.finfo(x.dtype).eps) * scale


def _on_diagonal(x: Value) -> Value:
    return np.triu(np.tril(np.ones_like(x, bool)))


def _diagonal(x: Value) -> Value:
    return np.diagonal(x, 0, -2, -1)


def _into_triangle(g: Value, lower: bool) -> Value:
    """NumPy reads one triangle of a Hermitian matrix, so that is where the gradient belongs."""
    both = g + adjoint(g)
    folded = (np.tril(both) + np.tril(both, -1)) / 2
    return folded if lower else adjoint(folded)


@by_gradients
def _cholesky_back(g: Value, factor: Value, upper: bool) -> Value:
    if upper:
        g, factor = adjoint(g), adjoint(factor)
    product = adjoint(factor) @ g
    halved = (np.tril(product) + np.tril(product, -1)) / 2
    inverse = np.linalg.inv(factor)
    return _into_triangle(adjoint(inverse) @ halved @ inverse, not upper)


@rule("linalg.cholesky")
def _cholesky(out: Value, a: Value, *, upper: bool = False) -> Pullbacks:
    return [(_cholesky_back, out, upper)]


def _idle(*gradients: Value) -> Value:
    """Which of the vectors, in columns, the loss doesn't use. If it uses none, all count as used:
    forward mode probes with zeros."""
    used: Any = sum((g != 0).sum(-2) for g in gradients) > 0
    return ~used & used.any(-1, keepdims=True)


def _over_gaps(x: Value, gaps: Value, values: Value, idle: Value) -> Value:
    """x / gaps, off the diagonal. Equal values leave their vectors open, so those have no gradient:
    NaN, unless the loss uses neither."""
    scale = np.abs(values).sum(-1)[..., None, None] / per_device(x, _order, shapes_of(x))
    tied = np.abs(gaps) <= TIED * np.finfo(gaps.dtype).eps * scale
    needless = _on_diagonal(gaps) | (idle[..., :, None] & idle[..., None, :])
    return x * np.where(tied, np.where(needless, 0, np.nan), 1 / np.where(tied, 1, gaps))


def _order(shape: tuple[int, ...]) -> int:
    return shape[-1] or 1


def _refuse_phases(turn: Value, scale: Value, name: str) -> None:
    if turn.dtype.kind == "c":
        refuse_if(
            _is_more_than_rounding(_diagonal(turn).imag, scale[..., 0]),
            f"The loss depends on the phases of the vectors that {name} gave, which are arbitrary. "
            "Use them in a way that a common phase doesn't change.",
        )


@by_gradients
def _eigh_back(g: Value, values: Value, vectors: Value, lower: bool) -> Value:
    by_values, by_vectors = g
    total = 0 if by_values is None else vectors * by_values[..., None, :]
    if by_vectors is not None:
        turn, gaps = adjoint(vectors) @ by_vectors, values[..., None, :] - values[..., :, None]
        _refuse_phases(turn, _largest(by_vectors), "eigh")
        total = total + vectors @ _over_gaps(turn, gaps, values, _idle(by_vectors))
    return _into_triangle(total @ adjoint(vectors), lower)


@rule("linalg.eigh")
def _eigh(out: Value, a: Value, UPLO: str = "L") -> Pullbacks:
    return [(_eigh_back, *out, UPLO.upper() == "L")]


composite("linalg.eigvalsh")(lambda a, UPLO="L": np.linalg.eigh(a, UPLO)[0])


def _leading(q: Value, g: Value | None, like: Value, name: str) -> tuple[Value, Value]:
    """The first columns of a unitary matrix, as many as `like` has, and their gradient. The others
    only complete the basis, so they move as those do."""
    count = per_device(q, _last, shapes_of(like))
    first, rest = per_device(q, _columns, None, count), per_device(q, _columns, count, None)
    if g is None:
        return q[first], np.zeros_like(q[first])
    turn = adjoint(q[rest]) @ g[rest]
    refuse_if(
        _is_more_than_rounding(turn - adjoint(turn), _largest(g)),
        f"The loss depends on how {name} completed the basis, which is arbitrary. Ask for the "
        "reduced decomposition, or use only the space that the further vectors span.",
    )
    return q[first], g[first] - q[rest] @ (adjoint(g[rest]) @ q[first])


def _last(shape: tuple[int, ...]) -> int:
    return shape[-1]


def _columns(start: int | None, stop: int | None) -> tuple[Any, slice]:
    return ..., slice(start, stop)


def _outside(u: Value, g: Value, s: Value, idle: Value) -> Value:
    """What moves the vectors `u` out of their span. If they span everything, nothing does."""
    spans_all = per_device(u, _is_square, shapes_of(u))
    needless = np.logical_or(idle, spans_all)[..., None, :]
    return np.where(needless, 0, g - u @ (adjoint(u) @ g)) / np.where(needless, 1, s[..., None, :])


def _is_square(shape: tuple[int, ...]) -> bool:
    return shape[-2] == shape[-1]


@by_gradients
def _svd_back(g: Value, u: Value, s: Value, vh: Value, hermitian: bool) -> Value:
    by_u, by_s, by_vh = g
    u, by_u = _leading(u, by_u, s, "svd")
    v, by_v = _leading(adjoint(vh), by_vh if by_vh is None else adjoint(by_vh), s, "svd")
    total = 0 if by_s is None else u * by_s[..., None, :] @ adjoint(v)
    if g[0] is not None or by_vh is not None:
        left, right, idle = adjoint(u) @ by_u, adjoint(v) @ by_v, _idle(by_u, by_v)
        _refuse_phases(left + right, _largest(by_u) + _largest(by_v), "svd")
        left, right = left - adjoint(left), right - adjoint(right)
        rows, columns = s[..., :, None], s[..., None, :]
        inner = _over_gaps(left + right, columns - rows, s, idle)
        inner = (inner + _over_gaps(left - right, columns + rows, s, idle)) / 2
        total = total + (u @ inner + _outside(u, by_u, s, idle)) @ adjoint(v)
        total = total + u @ adjoint(_outside(v, by_v, s, idle))
    return _into_triangle(total, True) if hermitian else total


@by_gradients
def _singular_values_back(g: Value, a: Value, hermitian: bool) -> Value:
    u, _, vh = np.linalg.svd(a, False, True, hermitian)
    total = u * g[..., None, :] @ vh
    return _into_triangle(total, True) if hermitian else total


@rule("linalg.svd")
def _svd(
    out: Value,
    a: Value,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
) -> Pullbacks:
    return [(_svd_back, *out, hermitian) if compute_uv else (_singular_values_back, a, hermitian)]


@rule("linalg.svdvals")
def _svdvals(out: Value, a: Value) -> Pullbacks:
    return [(_singular_values_back, a, False)]


@by_gradients
def _qr_back(g: Value, q: Value, r: Value) -> Value:
    """A wide matrix is a square one, and then columns that only R depends on."""
    by_r, diagonal = np.zeros_like(r) if g[1] is None else g[1], _diagonal(r)
    q, by_q = _leading(q, g[0], diagonal, "qr")
    count = per_device(r, _last, shapes_of(diagonal))
    first, rest = per_device(r, _columns, None, count), per_device(r, _columns, count, None)
    r, by_r = r.mT[first].mT, by_r.mT[first].mT
    by_q = by_q + q @ (r[rest] @ adjoint(by_r[rest]))
    mixed = r[first] @ adjoint(by_r[first]) - adjoint(by_q) @ q
    mirrored = _into_triangle(np.tril(mixed), True) + adjoint(np.tril(mixed, -1))
    square = adjoint(np.linalg.solve(r[first], adjoint(by_q + q @ mirrored)))
    return np.concatenate([square, q @ by_r[rest]], -1)


@rule("linalg.qr")
def _qr(out: Value, a: Value, mode: str = "reduced") -> Pullbacks:
    if mode not in ("reduced", "complete"):
        raise unsupported(f"qr with mode {mode!r}")
    return [(_qr_back, *out)]


@composite("linalg.qr")
def _only_r(a: Value, mode: str = "reduced") -> Value:
    return np.linalg.qr(a)[1] if mode == "r" else NotImplemented


def _is_wide(shapes: Shapes) -> bool:
    """Only speed depends on it."""
    return all(shape[-2] < shape[-1] for shape in getattr(shapes, "values", [shapes]))


def _by_pseudoinverse(g: Value, a: Value, inverse: Value) -> Value:
    """It holds among matrices of the same rank. No product is square in the longer side."""
    if _is_wide(shapes_of(a)):
        return adjoint(_by_pseudoinverse(adjoint(g), adjoint(a), adjoint(inverse)))
    projector, dual = inverse @ a, adjoint(inverse)
    refuse_if(
        _is_more_than_rounding(a - a @ projector, _largest(a)),
        "pinv or lstsq has cut off singular values that are more than rounding, and there is no "
        "rule for that. Lower rcond, or write it with np.linalg.svd.",
    )
    left, right = adjoint(g) @ (inverse @ dual), dual @ (inverse @ adjoint(g))
    return left - a @ (inverse @ left) + right - right @ projector - dual @ (g @ dual)


@by_gradients
def _pinv_back(g: Value, a: Value, inverse: Value, hermitian: bool) -> Value:
    if not hermitian:
        return _by_pseudoinverse(g, a, inverse)
    whole = _into_triangle(np.tril(a), True) + adjoint(np.tril(a, -1))
    return _into_triangle(_by_pseudoinverse(g, whole, inverse), True)


@rule("linalg.pinv")
def _pinv(
    out: Value, a: Value, rcond: object = None, hermitian: bool = False, *, rtol: object = None
) -> Pullbacks:
    return [(_pinv_back, a, out, hermitian)]


def _lstsq_parts(g: Value, a: Value, b: Value, x: Value, rcond: Any) -> tuple[Value, ...]:
    """As matrices: the pseudoinverse, and the gradients by the solution and by b - a @ x."""
    a = a.astype(x.dtype)
    if rcond is not None:  # LAPACK's reading of it
        rcond = np.where((rcond > 0) & (rcond < 1), rcond, np.finfo(x.dtype).eps)
    by_x, misfit = np.zeros_like(x) if g[0] is None else g[0], b - a @ x
    if x.ndim == 1:
        by_x, misfit = by_x[:, None], misfit[:, None]
    # The residuals are empty unless the matrix is tall and of full rank.
    weights = 0 if g[1] is None else 2 * resize_to(g[1], 0, per_device(x, _last, shapes_of(by_x)))
    return np.linalg.pinv(a, rtol=rcond), by_x, misfit * weights


@by_gradients
def _lstsq_by_matrix(g: Value, a: Value, b: Value, x: Value, rcond: Value) -> Value:
    inverse, by_x, by_misfit = _lstsq_parts(g, a, b, x, rcond)
    b, x = (v if v.ndim == 2 else v[:, None] for v in (b, x))
    total = _by_pseudoinverse(by_x @ adjoint(b), a, inverse) - by_misfit @ adjoint(x)
    return total if g[3] is None else total + conj(_singular_values_back(g[3], a, False))


@by_gradients
def _lstsq_by_values(g: Value, a: Value, b: Value, x: Value, rcond: Value) -> Value:
    inverse, by_x, by_misfit = _lstsq_parts(g, a, b, x, rcond)
    return (adjoint(inverse) @ by_x + by_misfit).reshape(shapes_of(b))


@rule("linalg.lstsq")
def _lstsq(out: Value, a: Value, b: Value, rcond: Value = None) -> Pullbacks:
    saved = operand(a), operand(b), out[0], rcond
    return [(_lstsq_by_matrix, *saved), (_lstsq_by_values, *saved)]
