"""Derivatives of products and of numpy.linalg."""

import string
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from parallel_device.autodiff.primitives import Shapes, Value, shapes_of
from parallel_device.autodiff.rules.movement import spread_to
from parallel_device.autodiff.rules.origins import moving
from parallel_device.autodiff.rules.table import (
    Pullbacks,
    composite,
    operand,
    rule,
    unsupported,
    widened,
)
from parallel_device.core.types import PyTree

LETTERS = string.ascii_letters


def _matmul_left(g: Value, b: Value, a_ndim: int) -> Value:
    if b.ndim == 1:
        return g[..., None] * b
    if b.ndim == 2 < a_ndim:  # one product over all batches
        return np.tensordot(g, b, (-1, 1))
    return (b @ g[..., None])[..., 0] if a_ndim == 1 else g @ b.mT


def _matmul_right(g: Value, a: Value, b_ndim: int) -> Value:
    if a.ndim == 1:
        return g * a if b_ndim == 1 else a[:, None] * g[..., None, :]
    if b_ndim == 1:
        return g @ a if a.ndim == 2 else (g[..., None, :] @ a)[..., 0, :]
    if b_ndim == 2 < a.ndim:  # one product over all batches, not one for each and then a sum
        batch = tuple(range(a.ndim - 1))
        return np.tensordot(a, g, (batch, batch))
    return a.mT @ g


@rule("matmul", "linalg.matmul")
def _matmul(out: Value, a: Value, b: Value, *, dtype: DTypeLike | None = None) -> Pullbacks:
    a, b = operand(a), operand(b)
    return [(_matmul_left, b, a.ndim), (_matmul_right, a, b.ndim)]


@composite("dot")
@widened
def _dot(a: Value, b: Value, out: None = None) -> Value:
    if not np.ndim(a) or not np.ndim(b):
        return np.multiply(a, b)
    return np.matmul(a, b) if np.ndim(b) <= 2 else np.tensordot(a, b, (-1, -2))


@composite("inner")
def _inner(a: Value, b: Value) -> Value:
    return np.tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else np.multiply(a, b)


composite("outer", "linalg.outer")(lambda a, b: np.ravel(a)[:, None] * np.ravel(b))
composite("vdot")(widened(lambda a, b: np.ravel(a) @ np.ravel(b)))
composite("matvec")(lambda a, b: np.matmul(a, operand(b)[..., None])[..., 0])
composite("vecmat")(lambda a, b: np.matmul(operand(a)[..., None, :], b)[..., 0, :])


@composite("vecdot", "linalg.vecdot")
@widened
def _vecdot(a: Value, b: Value, *, axis: int = -1, keepdims: bool = False) -> Value:
    a, b = (np.moveaxis(cast(np.ndarray, operand(x)), axis, -1) for x in (a, b))
    products = np.matmul(a[..., None, :], b[..., None])[..., 0]
    return np.moveaxis(products, -1, axis) if keepdims else products[..., 0]


@composite("tensordot", "linalg.tensordot")
@widened
def _tensordot(a: Value, b: Value, axes: PyTree = 2) -> Value:
    left, right = list(LETTERS[: np.ndim(a)]), list(LETTERS[26 : 26 + np.ndim(b)])
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    for i, j in zip(*(normalize_axis_tuple(p, len(s)) for p, s in zip(pairs, (left, right)))):
        right[j] = left[i]
    kept = [letter for letter in left + right if (letter in left) != (letter in right)]
    return np.einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b, optimize=True)


def _subscripts(spec: str, ndims: list[int]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with nothing left implicit."""
    inputs, arrow, output = spec.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spare = "".join(letter for letter in LETTERS if letter not in spec)
    widths = [ndim - len(term) + 3 if "..." in term else 0 for term, ndim in zip(terms, ndims)]
    batch = spare[: max(widths)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c in LETTERS and inputs.count(c) == 1))
    terms = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, widths)]
    return terms, output.replace("...", batch)


def _einsum_back(
    g: Value,
    output: str,
    own: str,
    shapes: Shapes,
    terms: list[str],
    others: list[Any],
    optimize: bool,
) -> Value:
    known = "".join(letter for letter in own if letter in output + "".join(terms))
    product = np.einsum(f"{','.join([output, *terms])}->{known}", g, *others, optimize=optimize)
    return spread_to(product[tuple(slice(None) if c in known else None for c in own)], shapes)


@composite("einsum")
def _without_repeats(spec: object, *operands: Value, **options: Any) -> Value:
    """Take diagonals first, so that the rule sees each letter once in an operand."""
    if not isinstance(spec, str):
        raise unsupported("einsum with lists of axes; give the subscripts as a string")
    terms, output = _subscripts(spec, [np.ndim(x) for x in operands])
    unique = ["".join(dict.fromkeys(term)) for term in terms]
    if unique == terms or (len(terms) == 1 and output == unique[0]):
        return NotImplemented
    operands = tuple(
        x if term == once else np.einsum(f"{term}->{once}", x)
        for x, term, once in zip(operands, terms, unique)
    )
    return np.einsum(f"{','.join(unique)}->{output}", *operands, **options)


@rule("einsum")
def _einsum(
    out: Value,
    spec: str,
    *operands: Value,
    optimize: object = False,
    dtype: DTypeLike | None = None,
) -> Pullbacks:
    arrays = [operand(x) for x in operands]
    terms, output = _subscripts(spec, [np.ndim(x) for x in arrays])
    if len(set(terms[0])) < len(terms[0]):
        return moving(np.einsum, (1,), (spec, *arrays), {})
    pullbacks: Pullbacks = [None]
    for i, (term, x) in enumerate(zip(terms, arrays)):
        others = terms[:i] + terms[i + 1 :], arrays[:i] + arrays[i + 1 :]
        pullbacks.append((_einsum_back, output, term, shapes_of(x), *others, bool(optimize)))
    return pullbacks


def _solve_right(g: Value, a: Value, vector: bool) -> Value:
    return np.linalg.solve(a.mT, g[..., None])[..., 0] if vector else np.linalg.solve(a.mT, g)


def _solve_left(g: Value, a: Value, x: Value, vector: bool) -> Value:
    by_b = _solve_right(g, a, vector)
    return -by_b[..., :, None] * x[..., None, :] if vector else -by_b @ x.mT


@rule("linalg.solve")
def _solve(out: Value, a: Value, b: Value) -> Pullbacks:
    a, vector = operand(a), np.ndim(b) == 1
    return [(_solve_left, a, out, vector), (_solve_right, a, vector)]


@rule("linalg.inv")
def _inv(out: Value, a: Value) -> Pullbacks:
    return [(lambda g, inverse: -inverse.mT @ g @ inverse.mT, out)]


def _by_inverse(g: Value, a: Value) -> Value:
    return g[..., None, None] * np.linalg.inv(a).mT


@rule("linalg.det")
def _det(out: Value, a: Value) -> Pullbacks:
    return [(lambda g, a, determinant: _by_inverse(g * determinant, a), a, out)]


@rule("linalg.slogdet")
def _slogdet(out: Value, a: Value) -> Pullbacks:
    return [(lambda g, a: None if g[1] is None else _by_inverse(g[1], a), a)]


def _into_triangle(g: Value, lower: bool) -> Value:
    """NumPy reads one triangle of a symmetric matrix, so that is where the gradient belongs."""
    folded = np.tril(g) + np.tril(g.mT, -1)
    return folded if lower else folded.mT


def _cholesky_back(g: Value, factor: Value, upper: bool) -> Value:
    if upper:
        g, factor = g.mT, factor.mT
    product = factor.mT @ g
    halved = (np.tril(product) + np.tril(product, -1)) / 2
    inverse = np.linalg.inv(factor)
    return _into_triangle(inverse.mT @ halved @ inverse, not upper)


@rule("linalg.cholesky")
def _cholesky(out: Value, a: Value, *, upper: bool = False) -> Pullbacks:
    return [(_cholesky_back, out, upper)]


def _eigh_back(g: Value, values: Value, vectors: Value, lower: bool) -> Value:
    by_values, by_vectors = g
    total = 0 if by_values is None else vectors * by_values[..., None, :]
    if by_vectors is not None:
        gaps = values[..., None, :] - values[..., :, None]
        diagonal = np.triu(np.tril(np.ones_like(gaps))) == 1
        mixing = np.where(diagonal, 0, (vectors.mT @ by_vectors) / np.where(diagonal, 1, gaps))
        total = total + vectors @ mixing
    return _into_triangle(total @ vectors.mT, lower)


@rule("linalg.eigh")
def _eigh(out: Value, a: Value, UPLO: str = "L") -> Pullbacks:
    return [(_eigh_back, *out, UPLO.upper() == "L")]


composite("linalg.eigvalsh")(lambda a, UPLO="L": np.linalg.eigh(a, UPLO)[0])


def _svdvals_back(g: Value, a: Value) -> Value:
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    return u * g[..., None, :] @ vh


@rule("linalg.svdvals")
def _svdvals(out: Value, a: Value) -> Pullbacks:
    return [(_svdvals_back, a)]
