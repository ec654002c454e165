"""Each rule in every form that it can be called in, and at the edges of its domain.

Values are compared with plain NumPy's, and derivatives with finite differences or with known ones.
"""

import ml_dtypes
import numpy
import pytest

import parallel_device as par
import parallel_device.numpy as np
from parallel_device import nn
from tests.parallel_device.autodiff.test_rules import UFUNCS, inside, listed
from tests.support import assert_same

# `a` and `b` are 2 x 3 x 4; `k` is each axis in turn, of length `n`, and `w` has that length.
ALONG_AN_AXIS = """
np.sum(a=a, axis=k) | a.mean(axis=k, keepdims=True) | np.prod(a, axis=k) | a.prod(k)
np.var(a, axis=k, ddof=1) | a.std(k, keepdims=True) | np.max(a, axis=k) | a.min(k, keepdims=True)
np.max(a, k, initial=0.6) | np.sum(a, k, where=b > 0.5) | np.ptp(a, axis=k)
np.nansum(a, axis=k) | np.nanmean(a, k, keepdims=True) | np.nanmax(a, k) | np.nanmin(a, axis=k)
np.average(a, axis=k, weights=w) | np.average(a, k, b, keepdims=True) | np.average(a, axis=k)
np.average(a, k, w, returned=True)[1] | np.average(a, (k, k - 1), b.sum(k - 2).T if k % 3 else b)
np.sum(a, (k, k - 1)) | np.var(a, (k - 1, k)) | np.prod(a, (k, k - 1), keepdims=True)
np.max(a, axis=(k, k - 1)) | np.cumsum(a, axis=k) | np.add.accumulate(a, axis=k)
np.multiply.reduce(a, axis=k) | np.minimum.reduce(a, k, keepdims=True) | np.sort(a, axis=k)
np.diff(a, axis=k) | np.diff(a, n - 1, k) | np.trace(a, 0, axis1=k, axis2=k - 1)
np.diagonal(a, offset=1, axis1=k, axis2=k - 1) | np.linalg.norm(a, axis=k) | np.vecdot(a, b, axis=k)
np.linalg.norm(a - 0.5, ord=1, axis=k, keepdims=True) | np.linalg.norm(a, 3, k)
np.linalg.norm(a, -np.inf, k) | np.linalg.norm(a, axis=(k, k - 1))
np.linalg.norm(a, 1, (k, k - 1))
np.linalg.norm(a, np.inf, (k, k - 1), True) | np.linalg.norm(a, 2, (k, k - 1))
np.tensordot(a, b, axes=([k], [k])) | np.tensordot(a=a, b=w, axes=(k, 0))
np.concatenate([a, b], axis=k) | np.stack(arrays=[a, b], axis=k) | np.append(a, values=b, axis=k)
np.array_split(a, 2, axis=k)[0] | np.unstack(a, axis=k)[1] | np.roll(a, shift=1, axis=k)
np.flip(a, axis=k) | np.repeat(a, repeats=np.arange(n), axis=k) | np.take(a, [1, 1, 0], axis=k)
np.take_along_axis(arr=a, indices=np.argsort(b, k), axis=k) | np.delete(a, 0, axis=k)
np.insert(a, 1, values=w[0], axis=k) | np.compress([0, 1], a, axis=k) | np.expand_dims(a, axis=k)
np.moveaxis(a, source=k, destination=0) | np.rot90(a, 1, axes=(k, k - 1)) | np.rollaxis(a, k)
np.lib.stride_tricks.sliding_window_view(a, 2, axis=k) | np.sum([a, b], axis=k)
np.std([a, b, a * b], k) | np.max([a, b], k) | np.prod((a, b), k) | np.cumsum([a, b], k)
np.average([a, b], k + 1, list(w)) | np.linalg.norm([a, b], axis=k) | np.sort([a, b], k)
np.diff([a, b], axis=k) | np.ptp([a, b], k) | np.nanmean([a, b], k) | np.flip([a, b], k)
"""
WITHOUT_AN_AXIS = """
np.clip(a, a_min=b - 0.1, a_max=0.7) | np.clip(a, min=b) | np.where(b > 0.5, [a, b], 1.0)
np.dot(a=a, b=b[0].T) | np.dot(a, b.mT) | np.inner(a, b) | np.outer(a=a, b=b[0]) | np.vdot(a, b)
a @ b.mT | np.matmul([a[0], b[1]], b[0].T) | np.einsum('ijk,ljk->li', a, b)
np.dot(list(a[0]), b[0, 0]) | np.polyval(p=list(b[0, 0]), x=a) | np.exp([a, b])
np.add([a, b], [b, 2 * a]) | np.pad(array=a, pad_width=((0, 1), (2, 0), (1, 1)), mode='wrap')
np.tile(A=a, reps=(2, 1)) | np.reshape([a, b], (4, -1), order='F') | np.tril(m=a, k=1)
np.transpose(a, axes=(1, 2, 0)) | np.broadcast_to(array=a[:, :1], shape=(5, 2, 3, 4)) | np.sinc(x=a)
np.linalg.det(a[..., 1:]) | np.linalg.inv(a=a[..., 1:] + 2 * np.eye(3)) | np.nan_to_num(x=a)
np.linalg.solve(a[..., 1:] + 2 * np.eye(3), b=b)
np.linalg.solve(a[..., 1:] + 2 * np.eye(3), b[0, :, 0])
np.linalg.slogdet(a @ a.mT)[1] | np.linalg.cholesky(a @ a.mT + np.eye(3))
np.linalg.eigvalsh(a @ a.mT)
np.linalg.svdvals(a) | np.linalg.det([[a[0, 0, 0], 1], [b[0, 0, 0], a[1, 1, 1]]]) | np.trace([a, b])
"""
SOLIDS = inside(1, (2, 3, 4)), inside(2, (2, 3, 4))


def compare(code, arguments, names="abw", **space):
    def f(*values, np=np):
        return eval(code, {"np": np, "nn": nn, **dict(zip(names, values)), **space})

    assert_same(par.vjp(f, *arguments)[0], f(*arguments, np=numpy))
    assert_same(par.jvp(f, arguments, arguments)[0], f(*arguments, np=numpy))
    par.check_gradients(lambda *values: np.sin(f(*values)), arguments, order=1)


@pytest.mark.parametrize("code", listed(ALONG_AN_AXIS))
def test_on_each_axis(code):
    for k in (0, 1, 2) if "k - " in code or "k + " in code else (0, 1, 2, -1, -2):
        n = SOLIDS[0].shape[k]
        compare(code, (*SOLIDS, inside(3, n)), k=k, n=n)


@pytest.mark.parametrize("code", listed(WITHOUT_AN_AXIS))
def test_by_keyword_and_with_lists(code):
    compare(code, SOLIDS)


@pytest.mark.parametrize(
    "code",
    [
        "a.prod(initial=2)",
        "a.mean(where=b > 0.5)",
        "np.quantile(a, 0.5, weights=b * b, method='inverted_cdf')",
        "a.std(mean=b)",
    ],
)
def test_an_argument_that_a_rule_doesnt_know_is_refused(code):
    with pytest.raises(TypeError, match="no gradient rule"):
        compare(code, SOLIDS)


@pytest.mark.parametrize("code", UFUNCS)
def test_a_ufunc_that_broadcasts(code):
    compare(code, (SOLIDS[0], inside(3, (3, 1))), "av")


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_nn_on_each_axis(name):
    for axis in (0, 1, 2, -2):
        shares = numpy.exp(SOLIDS[0]) / (total := numpy.exp(SOLIDS[0]).sum(axis, keepdims=True))
        right = {"softmax": shares, "log_softmax": numpy.log(shares)}
        value = par.vjp(lambda a, axis=axis: getattr(nn, name)(a, axis=axis), SOLIDS[0])[0]
        assert_same(value, right.get(name, numpy.log(total.squeeze(axis))))
        compare(f"nn.{name}(a, axis={axis})", SOLIDS)


INF = numpy.inf
EDGES = [  # the function of x, where, and its gradient
    ("x.max()", [2, 2, 1, 2], [1 / 3, 1 / 3, 0, 1 / 3]),
    ("np.maximum(x, 1).sum()", [1, 0, 2], [0.5, 0, 1]),
    ("np.ptp(x)", [1, 1, 3], [-0.5, -0.5, 1]),
    ("x.max()", [-INF, -INF], [0.5, 0.5]),
    ("x.prod()", [0, 2, 3], [6, 0, 0]),
    ("x.prod()", [0, 0, 3], [0, 0, 0]),
    ("x.prod()", [1e-30, 1e-30, 1e30], [1, 1, 0]),
    ("abs(x).sum()", [0, -1], [0, -1]),
    ("(x**2).sum() + (x**0).sum() + (x**1).sum()", [0, -1], [1, -1]),
    ("(0.0**x).sum()", [1, 2], [0, 0]),
    ("np.linalg.norm(x)", [0, 0], [0, 0]),
    ("np.linalg.norm(x[None], 3, axis=1).sum()", [0, 0], [0, 0]),
    ("np.linalg.norm(x, 3)", [2, 0], [1, 0]),
    ("np.hypot(x[0], x[1])", [3e30, 4e30], [0.6, 0.8]),
    ("np.hypot(x[0], x[1])", [0, 0], [0, 0]),
    ("np.arctan2(x[0], x[1])", [3e30, 4e30], [1.6e-31, -1.2e-31]),
    ("np.arctan2(x[0], x[1])", [3e-30, 4e-30], [1.6e29, -1.2e29]),
    ("x[0] / x[1]", [1e-30, 1e-30], [1e30, -1e30]),
    ("x[0] / x[1]", [1e30, 1e30], [1e-30, -1e-30]),
    ("np.arcsinh(x).sum() + np.arccosh(x).sum()", [1e30], [2e-30]),
    ("np.logaddexp(x[0], x[1])", [-1e9, -1e9], [0.5, 0.5]),
    ("np.logaddexp2(x[0], x[1])", [3e38, 3e38], [0.5, 0.5]),
    ("np.logaddexp(x[0], x[1])", [-INF, 1], [0, 1]),
    ("np.tanh(x).sum()", [1e30, -INF], [0, 0]),
    ("np.sinc(x).sum()", [0, 1e-6], [0, -(numpy.pi**2) / 3 * 1e-6]),
    ("np.exp(x).sum()", [-INF, 0], [0, 1]),
    ("nn.logsumexp(x)", [-INF, 1e30, 1e30], [0, 0.5, 0.5]),
    ("nn.softmax(x)[1]", [-INF, -1e30, -1e30], [0, 0.25, -0.25]),
    ("nn.cross_entropy(x, 1)", [-INF, 3e38, 3e38], [0, -0.5, 0.5]),
    ("np.where(x > 0, np.sqrt(np.where(x > 0, x, 1)), 0).sum()", [-1, 0, 4], [0, 0, 0.25]),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("code", "where", "slope"), EDGES)
def test_at_an_edge_in_float32(code, where, slope):
    def f(x):
        return eval(code, {"np": np, "nn": nn, "x": x})

    x = numpy.array(where, "f4")
    numpy.testing.assert_allclose(par.grad(f)(x), slope, rtol=1e-4, atol=1e-44)
    forward = [par.jvp(f, (x,), (step,))[1] for step in numpy.eye(len(x), dtype="f4")]
    numpy.testing.assert_allclose(forward, slope, rtol=1e-4, atol=1e-44)


@pytest.mark.host_only
@pytest.mark.parametrize("half", [numpy.float16, ml_dtypes.bfloat16])
def test_our_sums_in_half_precision_accumulate_in_float32(device, half):
    n, zeros = 4096, np.zeros((4096, 2), half)
    rows, ids = device.shard(numpy.ones((n, 2), half)), numpy.zeros(n, int)

    def close(actual, expected):
        numpy.testing.assert_allclose(numpy.asarray(actual, float), expected, rtol=0.01)

    close(nn.softmax(zeros, 0), 1 / n)
    close(nn.logsumexp(zeros, 0), numpy.log(n))
    close(nn.cross_entropy(zeros.T, [0, 1]), numpy.log(n))
    close(nn.segment_sum(zeros + 1, ids, 1), n)
    close(nn.segment_mean(zeros + 1, ids, 1), 1)
    for use in (
        lambda b: par.all_reduce((rows + b).astype("f4").sum()),
        lambda b: np.broadcast_to(b, (n, 2)).astype("f4").sum(),
        lambda b: b[None][ids].astype("f4").sum(),
        lambda b: np.tile(b, n).astype("f4").sum(),
    ):
        close(par.grad(use)(np.zeros(2, half)), n)
    close(par.grad(lambda x: x.max(0).astype("f4").sum())(zeros), 1 / n)
    close(par.grad(lambda x: x.mean(0).astype("f4").sum())(zeros), 1 / n)
