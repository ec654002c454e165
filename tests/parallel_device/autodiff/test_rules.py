"""Every rule against finite differences: reverse and forward, to second order."""

import numpy
import pytest
from scipy import sparse, special

import parallel_device as par
import parallel_device.numpy as np
from parallel_device import nn
from parallel_device.autodiff.rules.elementwise import PARTIALS
from parallel_device.autodiff.rules.special import PARTIALS as SPECIAL
from parallel_device.autodiff.rules.table import RULES
from parallel_device.autodiff.tape import Recorder
from parallel_device.autodiff.tracker import Tracker
from parallel_device.core.context import CURRENT, setting
from tests.support import assert_holds, assert_same, in_this_numpy, spread, values

# `a` and `b` are 3 x 3 and `v` has 3 elements, all between 0.2 and 0.9; `s` is positive definite.
CASES = """
np.arccosh(a + 1) | np.ldexp(a, 2) | np.heaviside(0 * a.round(), b) | np.where(a > 0.5, b, v)
v[0].conj() | v[0].real * v[1].conjugate() | np.nan_to_num(a) + np.sinc(b) + a.real + a.imag
np.round(a) * np.around(b) + np.fix(v) * v
np.zeros_like(a) + np.ones_like(a) * np.full_like(a, v[0]) + np.empty_like(a)[:0].sum()
np.full(3, v[1])
a ** 2 + a ** 3.5 + 2 ** b + a ** 0 | abs(-a) / v - +b % 0.17 | np.clip(a, 0.4, v + 0.3)
a.clip(max=0.6) | np.modf(a * 3)[0] + np.divmod(a, 0.13)[1] + np.frexp(b)[0] | np.polyval(v, a)
np.subtract.outer(v, a) | a @ b | a @ v | v @ a | v @ v | np.stack([a, b]) @ b
a @ np.stack([a, b]) | np.stack([a, b]) @ v | v @ np.stack([a, b]) | np.linalg.matmul(a, b)
a.dot(b) | np.dot(a, np.stack([a, b])) | np.dot(v[0], a) | np.inner(a, b) | np.outer(v, a)
np.vdot(a, b) | np.vecdot(a, v) | np.tensordot(a, b, ([0], [1])) | np.tensordot(a, b)
np.einsum('ij,jk,k->i', a, b, v) | np.einsum('ii', a) | np.einsum('ii,j->ij', a, v)
np.einsum('...j,j', np.stack([a, b]), v) | np.einsum('ij->', a) | np.einsum('ij,ij->j', a[:1], b)
np.sum(a) * a.sum(0) | a.mean((0, 1), keepdims=True) * np.mean(b, axis=-1) | a.prod(1) * np.prod(b)
np.prod(a * [0, 1, 1] + (b - b.copy()), 1) | a.var(0, ddof=1) + np.std(b) | np.sum(a, where=b > 0.5)
a.max(1) * np.min(b) + np.amax(a) + np.amin(a) + np.max(b) + b.min() + np.nanmax(a) + np.nanmin(a)
np.mean([v * v, a[0]], 0)
np.ptp(a, 0) | np.average(a, 0, v) | np.nansum(a) * np.nanmean(b, 0) | a.cumsum(1) * np.cumsum(b)[3]
np.add.reduce(a) * np.maximum.reduce(b, 1) | np.add.accumulate(a) | np.trace(a, 1) * a.trace()
a.reshape(9, order='F') * np.ravel(b) * b.flatten() * a.ravel() * np.reshape(a, -1) | a.T @ b.mT
np.transpose(np.stack([a, b]), (2, 0, 1)) * a.transpose(1, 0)[:, None]
np.linalg.matrix_transpose(a)
np.moveaxis(a[None], 0, 2).squeeze() * np.swapaxes(b, 0, 1) * a.swapaxes(0, 1) * np.squeeze(a[None])
np.expand_dims(v, 1) * np.broadcast_to(v, (3, 3)) | np.concatenate([a, b[:1], numpy.ones((1, 3))])
np.concatenate((a, v), None) | np.hstack([v, v[0]]) | np.vstack([a, v]) | np.dstack([a, b])
np.column_stack([v, a]) | np.append(a, v) | np.block([[a, b], [v, v]])
np.array([[v[0], 1], v[1:]]) | np.atleast_1d(v[0]) * np.atleast_2d(v) * np.atleast_3d(a)
np.split(a, 3)[1] * np.array_split(b, 2, 1)[1]
np.hsplit(a, 3)[0] * np.vsplit(a, 3)[1] * np.dsplit(a[None], 3)[0] | a * np.unstack(b)[2]
np.pad(a, 1, constant_values=3) * np.pad(b, 1, 'reflect') | np.tile(v, (2, 2)) | np.roll(a, 1, 0)
np.repeat(a, [1, 0, 2], 0) * a.repeat(1, 0)
np.diag(v) @ np.diag(a) * a.diagonal() * np.diagonal(b)
np.tril(a) + np.triu(b, 1) + np.diagflat(v) + np.linalg.diagonal(a)
np.rollaxis(a, 1) * np.rot90(b) | np.flip(a) * np.fliplr(b) * np.flipud(a)
np.sort(a, 0) * np.sort(b, None)[:3] | np.diff(a, 2) | np.take(a, [0, 0, 8]) * a.take([1], 1)
np.take_along_axis(a, np.argsort(b, 1), 1) | np.resize(v, 5)
np.delete(v, 1) * np.compress([1, 0, 1], v) * v.compress([1, 1, 0]) | np.insert(v, 1, a[0])
np.lib.stride_tricks.sliding_window_view(v, 2) | a[[0, 0, 2], 1:] * b[1, -1] | a[b > 0.5] ** 2
np.copy(a) * a.copy() * np.array(a) * np.asarray(a, order='F') * np.asanyarray(a, order='F')
np.asfortranarray(a) * np.ascontiguousarray(b.T) * a.astype(float) * np.astype(a, float) | a.round()
np.linalg.norm(a) * np.linalg.norm(a, 1) * np.linalg.norm(v, 3) * np.linalg.norm(a, np.inf, 1)
np.linalg.norm(s, 2) * np.linalg.norm(s, 'nuc') | np.linalg.solve(s, v) | np.linalg.solve(s + a, b)
np.linalg.inv(s + a) | np.linalg.det(s + a) * np.linalg.slogdet(s + b)[1]
np.linalg.cholesky(s + a / 9) | np.linalg.cholesky(s + a / 9, upper=True)
np.linalg.eigvalsh(s + a, 'U') | abs(np.linalg.eigh(s + b)[1]) ** 2 | nn.relu(a - 0.5) ** 2
nn.softmax(a) * nn.log_softmax(b, 0) | nn.logsumexp(a) * nn.logsumexp(b, None)
nn.cross_entropy(a, [2, 0, 0]) | nn.cross_entropy(np.tile(a, 20), [2, 0, 50])
nn.cross_entropy(v, 1) | nn.segment_sum(a, [2, 0, 2], 4) * nn.segment_mean(b, [1, 1, 0], 4)
nn.segment_prod(a, [1, 1, 0], 3)
np.roll(a, (1, -2), (0, 1)) | np.angle(a - 0.5) * np.sign(b) | np.diff(a, 1, 0, v[0], b[:2])
np.cumprod(a, 0) * b.cumprod()[4] | np.cumprod(a * [1, 0, 1] + (b - b.copy()))
np.multiply.accumulate(a) | np.select([a > 0.6, b > 0.5], [v, b * b], a[0, 0])
np.median(tall) * np.median(tall, 0) | np.nanmedian(a, 1, keepdims=True) | np.percentile(a, 30)
np.quantile(tall, [0, 0.3, 1], 0) | np.quantile(a, [[0.2], [0.7]], (1, 0), method='midpoint')
np.nanquantile(a, 0.4, 1)
np.nanpercentile(np.where(tall > 0.8, np.nan, tall), 55, method='hazen')
np.partition(tall, 1, 0) | np.partition(a, [2, 5], None) | np.bincount([2, 0, 2], v, 5)
np.cov(tall) | np.cov(a, b, False, True) | np.cov(v) | np.cov(v, a[0], ddof=0) | np.corrcoef(a, v)
np.cov(a, fweights=[1, 3, 2], aweights=abs(v)) | np.stack(np.gradient(tall))
np.gradient(v, a[0, 0])
np.gradient(tall, np.cumsum(abs(tall[:, 0])), axis=0, edge_order=2) | np.gradient(a, 2, 3)[1]
np.trapezoid(tall) | np.trapezoid(a, v, axis=0) | np.trapezoid(a, b) | np.trapezoid(v, dx=a[0, 0])
np.interp(3 * a.real - 1, np.cumsum(v.real), b[0])
np.interp([0, 0.5, 9], [0.1, 1, 2], v, a[0, 0], 2)
np.interp(9 * a.real, v.real, b[0], period=1.3) | np.interp(v[0].real, [0.0], [1.0]) * v
np.convolve(v, a.ravel()) | np.convolve(v[:2], a.ravel(), 'same')
np.convolve(a.ravel(), v, 'valid')
np.correlate(a.ravel(), v[:2], 'same') | np.correlate(v[:2], a.ravel(), 'same')
np.correlate(v, a[0])
np.correlate(tall[:, 0], a.ravel(), 'full') | np.convolve(v[0], [1, 2]) | np.cross(a, v)
np.cross(a, b, 0, 1, 0) | np.linalg.cross(a, b, axis=0) | np.kron(tall, a[:2]) | np.kron(v, a)
np.kron(v[0], a) | np.linspace(v[0], v[1], 5) | np.linspace(v, 2, 4, False, axis=1)
np.multiply(*np.linspace(0, v, 3, retstep=True)) | np.r_[v, 0, a[0, 0], 1:3, [v[1], 2]]
np.c_[a, v] | np.r_['1,2,0', v, b[0]] | np.einsum(a, [0, 1], tall, [2, 1], [2, 0])
np.einsum(a, [30, 1], v, [..., 1]) | np.einsum(a, [0, 0]) | np.linalg.multi_dot([v, a, b])
np.linalg.matrix_power(s + a, -2) * np.linalg.matrix_power(a, 5) + np.linalg.matrix_power(b, 0)
rebuilt(*np.linalg.svd(tall, False)) | rebuilt(*np.linalg.svd(tall.T)) | rebuilt(*np.linalg.svd(a))
rebuilt(*np.linalg.svd(np.stack([tall, tall**2]))) | np.linalg.svd(tall, compute_uv=False)
rebuilt(*np.linalg.svd(a - b, hermitian=True)) | np.linalg.svd(a - b, False, False, True)
(abs(np.linalg.svd(tall[:, :2])[0][:, 2:]) ** 2).sum(1) | np.linalg.qr(tall, 'r')
np.concatenate(np.linalg.qr(tall)) | np.hstack(np.linalg.qr(tall.T)) | np.linalg.qr(a)[0]
np.linalg.qr(tall, 'complete')[0][:, :3] * np.linalg.qr(tall, 'complete')[1]
np.linalg.pinv(tall) | np.linalg.pinv(np.stack([tall.T, tall.T**2]))
np.linalg.pinv(s + a, hermitian=True)
np.linalg.pinv(tall[:, :2] @ b[:2], 1e-9) | np.linalg.lstsq(tall, tall[:, 0] ** 2)[0]
np.linalg.lstsq(tall.T, b)[0] + np.linalg.lstsq(tall.T, b)[1].sum()
np.linalg.lstsq(tall, tall**3, -1)[1]
np.linalg.lstsq(tall, tall[:, 0] ** 2)[3] | np.fft.fft(a) * np.fft.ifft(b, axis=0, norm='ortho') / 9
np.fft.fft(v, 5, norm='forward') + np.fft.ifft(a.ravel(), 5) | np.fft.rfft(tall.real, axis=0) / 9
np.fft.rfft(a.real, 4, norm='ortho') * np.fft.rfft(b.real, 2, 0)[0] | np.fft.irfft(tall, axis=0)
np.fft.irfft(a, 7) | np.fft.irfft(tall, 3, 0, 'forward') | np.fft.hfft(a, 5, norm='ortho')
np.fft.ihfft(tall.real, axis=0) | np.fft.fft2(tall, (4, 4)) / 9 | np.fft.ifft2(tall, norm='ortho')
np.fft.fftn(tall, (2, -1), (1, 0)) / 9 | np.fft.ifftn(a[None]) | np.fft.rfft2(tall.real) / 9
np.fft.rfftn(tall.real, axes=(1, 0)) / 9 | np.fft.irfft2(tall) | np.fft.irfftn(tall, (3, 6), (1, 0))
np.fft.fftshift(tall) * np.fft.ifftshift(tall, 0) | matrix @ v | matrix.dot(a) | tall.T @ matrix
np.gradient(v, numpy.array([9, 7, 4], 'u4')) | np.bincount([True, False, True], v)
np.median(a + 0, 0, overwrite_input=True) | v * range(3)
sparse.csc_matrix(matrix) * v | v * sparse.coo_matrix(matrix.T)
"""
WRITES = """
y[0] = v * v | y[[0, 0], 1] = v[:2] | y[b > 0.5] = v[0] | y *= b | y /= v | y[1:] += b[1:] * v
y @= b | y[0][1:] *= v[:2] | np.multiply(a, b, out=y, where=b > 0.5) | y.sort()
y = np.exp(y); y += b; y[0] *= y[1]; y.partition(1) | z = y * y; y[...] = b; y = y * z
np.var(a, 0, None, y[0], 1) | z = y[0, 1, ...]; z *= v[0]
np.add.at(y, [0, 0], v) | np.copyto(y, v * v) | np.fill_diagonal(y, v) | y.fill(v[0]) | y[:] = 1
y[0] = [v[1], 2, v[0]] | y = np.zeros((3, 3)); row = y[1]; y[1:] += v; y = y * row
y = np.ones((3, 3)); y[0] = v; y[1] = y[0] * v; y[2] = np.sin(y[1])
"""
COLLECTIVES = """
par.all_reduce(x) * x | par.all_reduce({'p': x * w, 'q': w}, 'mean')['p']
par.all_reduce(x, 'max') * x | par.all_reduce(x, 'prod') | par.all_reduce(x * w, groups=groups) * x
par.all_gather(z * w) * w | par.all_gather(z, groups=groups) | par.all_gather(x.sum())
par.all_gather(z.T, -1) | par.broadcast(z, n - 1) | par.reduce_scatter(x * w)
par.reduce_scatter(x, 'mean', 1, groups=groups) | par.reduce_scatter(x, 'min')
par.all_to_all(z * w) | par.all_to_all(z, 1, 0) | par.shift(z * w) | par.shift(z, -1, wrap=False)
par.permute(z, [(0, i) for i in range(n)]) | par.exact_sum(z * w, 0) | device.shard(w) * x[0, 0]
par.all_to_all(z * w, groups=groups) | par.all_to_all(z, 1, 0, groups=groups)
par.broadcast(z * w, groups=groups)
par.all_to_all(x * w, sizes=np.roll(lengths, device.device_ids))
device.replicate(x) * w | z.mean() * z[z > 0.5].sum() / (z.shape[0] + 1)
np.concatenate([z, x]) * w
"""

pytestmark = pytest.mark.filterwarnings("ignore:CuPy", "ignore:Casting complex")


def listed(text):
    return [
        code.strip() for code in text.strip().replace("\n", "|").split("|") if in_this_numpy(code)
    ]


UFUNCS = [
    f"np.{name}({'a, v'[: 3 * ufunc.nin - 2]})"
    for name in " ".join(PARTIALS).split()
    if isinstance(ufunc := getattr(numpy, name, None), numpy.ufunc)
    and name not in ("ldexp", "arccosh")
]


def inside(seed, shape):
    return numpy.random.default_rng(seed).uniform(0.2, 0.9, shape)


ARGUMENTS = (inside(1, (3, 3)), inside(2, (3, 3)), inside(3, 3))


COMPLEX = tuple(x + 1j * inside(seed, x.shape) / 3 for seed, x in enumerate(ARGUMENTS, 4))
MATRIX = sparse.csr_array(np.triu(inside(7, (5, 3)), -1))


def rebuilt(u, s, vh):
    """A function of a decomposition that its arbitrary phases don't change."""
    count = s.shape[-1]
    return u[..., :count] * np.sqrt(s)[..., None, :] @ vh[..., :count, :]


def function_of(code, statement=False, np=np, raw=False):
    lines = [
        "def f(a, b, v):",
        "s, y = a @ a.conj().T + numpy.diag([1.0, 2, 3]), a * 2",
        "tall = np.concatenate([a, b[:2]])" if "tall" in code else "",
        code if statement else f"y = {code}",
        "return y" if raw else "return y * np.sin(y)",
    ]
    space = {"np": np, "numpy": numpy, "nn": nn}
    space |= {"sp": special, "sparse": sparse, "matrix": MATRIX, "rebuilt": rebuilt}
    exec("\n    ".join(lines), space)
    return space["f"]


@pytest.mark.parametrize("code", UFUNCS + listed(CASES))
def test_an_op(code):
    expected = function_of(code, np=numpy, raw=True)(*ARGUMENTS)
    assert_same(par.vjp(function_of(code, raw=True), *ARGUMENTS)[0], expected)
    par.check_gradients(function_of(code), ARGUMENTS, order=2)


def takes_complex_values(f):
    try:
        f(*COMPLEX)
    except (TypeError, numpy.exceptions.ComplexWarning):
        return False
    return True


@pytest.mark.parametrize("code", UFUNCS + listed(CASES) + listed(WRITES))
def test_an_op_on_complex_values(code):
    f = function_of(code, statement=code in listed(WRITES))
    if takes_complex_values(f):
        par.check_gradients(f, COMPLEX, order=2)
    if takes_complex_values(lambda a, b, v: f(a.real, b, v)) and "b" in code:
        par.check_gradients(f, (ARGUMENTS[0], *COMPLEX[1:]))


@pytest.mark.parametrize("name", SPECIAL)
def test_a_special_function(name):
    partials = SPECIAL[name]
    first = "2" if partials[0] is None else "a"
    f = function_of(f"sp.{name}({first}{', v + 1' * (len(partials) > 1)})")
    par.check_gradients(f, ARGUMENTS, order=2)
    if takes_complex_values(f) and name not in ("digamma", "ive"):
        par.check_gradients(f, COMPLEX)


@pytest.mark.parametrize("code", listed(WRITES))
def test_a_write(code):
    par.check_gradients(function_of(code, statement=True), ARGUMENTS, order=2)


def test_the_cases_reach_every_rule(monkeypatch):
    reached, derive = set(), Tracker._derive
    monkeypatch.setattr(Recorder, "handle", Tracker.handle)
    monkeypatch.setattr(
        Tracker, "_derive", lambda self, *a: (reached.add(a[1].rule_key), derive(self, *a))[1]
    )
    for code in UFUNCS + listed(CASES):
        par.vjp(function_of(code), *ARGUMENTS)
    numpys = {
        key for key in RULES if (getattr(key, "__module__", None) or "numpy").startswith("numpy")
    }
    numpys -= {getattr(special, name) for name in SPECIAL}
    # On a CPU, np.real returns a real argument itself.
    assert [key.__name__ for key in numpys - reached] in ([], ["real"])


def test_varying_gradients_equal_those_of_plain_arrays(device):
    arguments = [[x + rank / 100 for rank in range(device.size)] for x in ARGUMENTS]
    tensors = [spread(device, xs) for xs in arguments]
    for code in listed(CASES)[:: 1 if device.gpus else 5]:
        f = function_of(code)
        gradient = par.grad(lambda *xs, f=f: f(*xs).sum().real, (0, 1, 2))
        with setting(CURRENT, None):
            expected = [gradient(*xs) for xs in zip(*arguments)]
        for ours, right in zip(gradient(*tensors), zip(*expected)):
            assert_holds(device, ours, right)


@pytest.mark.parametrize("code", listed(COLLECTIVES))
def test_a_collective(device, code):
    n = device.size
    space = {"par": par, "np": np, "n": n, "device": device}
    space["lengths"] = np.bincount(np.array([0, 0, n - 1]), minlength=n)
    space["groups"] = [list(range(n))[start::2] for start in range(min(n, 2))]
    x = spread(device, [inside(rank, (3, 2)) for rank in range(n)])
    z = spread(device, [inside(rank + 9, ((2, 5, 1, 3)[rank % 4], 2)) for rank in range(n)])

    def f(x, z, w):
        return np.sin(eval(code, {**space, "x": x, "z": z, "w": w}))

    par.check_gradients(f, (x, z, device.replicate(values(0, 2))), order=1 if device.gpus else 2)
