"""Every rule against finite differences: reverse and forward, to second order."""

import numpy
import pytest

import parallel_device as par
import parallel_device.numpy as np
from parallel_device import nn
from parallel_device.autodiff.rules.elementwise import PARTIALS
from parallel_device.autodiff.rules.table import RULES
from parallel_device.autodiff.tracker import Tracker
from parallel_device.core.context import CURRENT, setting
from tests.support import assert_holds, spread, values

# `a` and `b` are 3 x 3 and `v` has 3 elements, all between 0.2 and 0.9; `s` is positive definite.
CASES = """
np.arccosh(a + 1) | np.ldexp(a, 2) | np.heaviside(0 * a.round(), b) | np.where(a > 0.5, b, v)
v[0].conj() | v[0].real * v[1].conjugate() | np.nan_to_num(a) + np.sinc(b) + a.real + a.imag
np.round(a) * np.around(b) + np.fix(v) * v
np.zeros_like(a) + np.ones_like(a) * np.full_like(a, v[0]) + np.empty_like(a) + np.full(3, v[1])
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
np.hsplit(a, 3)[0] * np.vsplit(a, 3)[1] * np.dsplit(a[None], 3)[0] * np.unstack(b)[2]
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
np.linalg.eigvalsh(s + a, 'U') | np.linalg.eigh(s + b)[1] ** 2 | nn.relu(a - 0.5) ** 2
nn.softmax(a) * nn.log_softmax(b, 0) | nn.logsumexp(a) * nn.logsumexp(b, None)
nn.cross_entropy(a, [2, 0, 0]) | nn.cross_entropy(np.tile(a, 20), [2, 0, 50])
nn.cross_entropy(v, 1) | nn.segment_sum(a, [2, 0, 2], 4) * nn.segment_mean(b, [1, 1, 0], 4)
nn.segment_prod(a, [1, 1, 0], 3)
"""
WRITES = """
y[0] = v * v | y[[0, 0], 1] = v[:2] | y[b > 0.5] = v[0] | y *= b | y /= v | y[1:] += b[1:] * v
y @= b | y[0][1:] *= v[:2] | np.multiply(a, b, out=y, where=b > 0.5) | y.sort()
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

pytestmark = pytest.mark.filterwarnings("ignore:CuPy")


def listed(text):
    return [code.strip() for code in text.strip().replace("\n", "|").split("|")]


UFUNCS = [
    f"np.{name}({'a, v'[: 3 * ufunc.nin - 2]})"
    for name in " ".join(PARTIALS).split()
    if isinstance(ufunc := getattr(numpy, name, None), numpy.ufunc)
    and name not in ("ldexp", "arccosh")
]


def inside(seed, shape):
    return numpy.random.default_rng(seed).uniform(0.2, 0.9, shape)


ARGUMENTS = (inside(1, (3, 3)), inside(2, (3, 3)), inside(3, 3))


def function_of(code, statement=False):
    def f(a, b, v):
        space = {"np": np, "numpy": numpy, "nn": nn, "a": a, "b": b, "v": v}
        space |= {"s": a @ a.T + numpy.diag([1.0, 2, 3]), "y": a * 2}
        exec(code if statement else f"y = {code}", space)
        return space["y"] * np.sin(space["y"])

    return f


@pytest.mark.parametrize("code", UFUNCS + listed(CASES))
def test_an_op(code):
    singular_values = "'nuc'" in code  # their second derivative has no rule, and raises
    par.check_gradients(function_of(code), ARGUMENTS, order=1 if singular_values else 2)


@pytest.mark.parametrize("code", listed(WRITES))
def test_a_write(code):
    par.check_gradients(function_of(code, statement=True), ARGUMENTS, order=2)


def test_the_cases_reach_every_rule(monkeypatch):
    reached, derive = set(), Tracker._derive
    monkeypatch.setattr(
        Tracker, "_derive", lambda self, *a: (reached.add(a[1].rule_key), derive(self, *a))[1]
    )
    for code in UFUNCS + listed(CASES):
        par.vjp(function_of(code), *ARGUMENTS)
    numpys = {
        key for key in RULES if (getattr(key, "__module__", None) or "numpy").startswith("numpy")
    }
    # On a CPU, np.real returns its argument itself.
    assert {key.__qualname__ for key in numpys - reached} == {"real"}


def test_varying_gradients_equal_those_of_plain_arrays(device):
    arguments = [[x + rank / 100 for rank in range(device.size)] for x in ARGUMENTS]
    tensors = [spread(device, xs) for xs in arguments]
    for code in listed(CASES)[:: 1 if device.gpus else 5]:
        f = function_of(code)
        gradient = par.grad(lambda *xs, f=f: f(*xs).sum(), (0, 1, 2))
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
