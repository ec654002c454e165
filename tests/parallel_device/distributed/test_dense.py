"""The blocked algorithms on one large matrix give NumPy's results, and gather nothing."""

import numpy as np
import pytest

import parallel_device as par
from parallel_device.distributed import exchange, gather_warning, passing, plans
from parallel_device.distributed.dense import grid, summa
from parallel_device.distributed.rules import contractions
from tests.parallel_device.distributed.layouts import LAYOUTS, assert_matches, gathers_refused
from tests.support import assert_same, values

pytestmark = pytest.mark.filterwarnings("ignore:CuPy")
N = 13
linalg = np.linalg


@pytest.fixture(autouse=True)
def small_matrices_are_blocked(monkeypatch):
    monkeypatch.setattr(grid, "LEAST_BLOCK", 3)
    monkeypatch.setattr(summa, "LEAST_WIDTH", 3)
    monkeypatch.setattr(contractions, "PANELS_FROM", 1)
    monkeypatch.setattr(gather_warning, "WARN_FROM", 1)
    contractions._product.cache_clear()
    plans._plan.cache_clear()
    with gathers_refused():
        yield
    contractions._product.cache_clear()
    plans._plan.cache_clear()


def definite(dtype=float, n=N):
    a = values(3, (n, n), dtype)
    return a @ a.conj().T + np.eye(n, dtype=dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(device, layout):
    a, b, spd = values(0, (N, N)), values(1, (N, 5)), definite()
    x, y, s = (LAYOUTS[layout](device, each) for each in (a, b, spd))
    assert_matches(linalg.solve(x, y), linalg.solve(a, b))
    assert_matches(linalg.cholesky(s), linalg.cholesky(spd))
    assert_matches(x @ y, a @ b)
    assert_matches(y.T @ device.distribute(a, 1), b.T @ a)
    assert_same(np.asarray(x), a, exact=True)


@pytest.mark.parametrize("dtype", ["f4", "c16", "c8", "i2", ">f8"])
def test_each_dtype(device, dtype):
    a, b = values(0, (N, N), dtype), values(1, N, dtype)
    x = device.distribute(a)
    assert_matches(linalg.inv(x), linalg.inv(a))
    assert_matches(linalg.solve(x, b), linalg.solve(a, b))
    assert_matches(linalg.slogdet(x), linalg.slogdet(a))
    assert_matches(linalg.det(x), linalg.det(a))
    assert_matches(x @ x, a @ a)


def test_cholesky_reads_one_triangle(device):
    spd = definite(complex)
    lower = np.where(np.tri(N, dtype=bool), spd, np.nan)
    assert_matches(linalg.cholesky(device.distribute(lower)), linalg.cholesky(spd))
    found = linalg.cholesky(device.distribute(lower.conj().T), upper=True)
    assert_matches(found, linalg.cholesky(spd, upper=True))


def test_residuals_of_hard_matrices_are_like_lapacks(device):
    n = 30
    u, v = (linalg.qr(values(seed, (n, n)))[0] for seed in (0, 1))
    graded = u * np.logspace(0, -14, n)
    needs_pivots = np.eye(n)[::-1] + 1e-18 * values(2, (n, n))
    b = values(3, (n, 2))
    for a in (graded @ v, needs_pivots, np.vander(np.linspace(0, 1, n))):

        def residual(x, a=a):
            return linalg.norm(a @ x - b) / linalg.norm(a) / linalg.norm(x)

        found = np.asarray(linalg.solve(device.distribute(a), b))
        assert residual(found) <= 4 * residual(linalg.solve(a, b)) + 2e-17
    spd = graded @ u.T
    factors = np.asarray(linalg.cholesky(device.distribute(spd))), linalg.cholesky(spd)
    ours, theirs = (linalg.norm(np.tril(x @ x.T - spd)) for x in factors)
    assert ours <= 4 * theirs


@pytest.mark.host_only
@pytest.mark.parametrize("where", [0, 7, N - 1])
def test_singular_and_indefinite_matrices_raise_everywhere(device, where):
    a, spd = values(0, (N, N)), definite()
    a[:, where], spd[where, where] = 0, -1
    x = device.distribute(a)
    for call in (lambda: linalg.inv(x), lambda: linalg.solve(x, a[0])):
        with pytest.raises(linalg.LinAlgError, match="Singular"):
            call()
    with pytest.raises(linalg.LinAlgError, match="not positive definite"):
        linalg.cholesky(device.distribute(spd))
    assert_matches(linalg.slogdet(x), linalg.slogdet(a))
    assert linalg.det(x) == 0


def test_equal_rows_are_singular_wherever_numpy_finds_them_so(device):
    matrices = [values(seed, (N, N)) for seed in range(60)]
    for seed, a in enumerate(matrices):
        a[-1] = a[seed % (N - 1)]
    singular = [a for a in matrices if linalg.det(a) == 0][:6]
    assert singular
    for a in singular:
        x = device.distribute(a)
        assert linalg.det(x) == 0
        for call in (linalg.inv, lambda x: linalg.solve(x, np.ones(N))):
            with pytest.raises(linalg.LinAlgError, match="Singular"):
                call(x)
    scaled = values(0, (N, N)) * np.geomspace(1, 1e-30, N)
    assert_matches(linalg.slogdet(device.distribute(scaled)), linalg.slogdet(scaled))


@pytest.mark.host_only
def test_an_overflow_on_one_device_is_raised_by_all(device):
    a = values(0, (N, N))
    a[-1, 0] = a[0, -1] = 1e200
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        device.distribute(a) @ device.distribute(a)
    assert device.distribute(a[1:-1]).max() == a[1:-1].max()


LOSSES = {
    "solve": lambda a, b: linalg.solve(a, b),
    "solve a vector": lambda a, b: linalg.solve(a, b[:, 1]),
    "inv": lambda a, b: linalg.inv(a) * b,
    "product": lambda a, b: a @ b,
    "cholesky": lambda a, b: linalg.cholesky(a) * b,
    "upper": lambda a, b: linalg.cholesky(a, upper=True) * b,
    "det": lambda a, b: linalg.det(a / 9) * b,
    "slogdet": lambda a, b: linalg.slogdet(a)[0] * linalg.slogdet(a)[1] + b,
}


@pytest.mark.host_only
@pytest.mark.parametrize(("dtype", "layout"), [(float, "copies"), (complex, "first axis")])
@pytest.mark.parametrize("name", LOSSES)
def test_derivatives_are_those_of_the_serial_program(device, name, dtype, layout):
    def loss(a, b):
        return np.sin(LOSSES[name](a, b).real).sum()

    def derivatives(a, b):
        slopes = par.grad(loss, (0, 1))
        second = par.grad(lambda a: (abs(slopes(a, b)[0]) ** 2).sum())(a)
        return *slopes(a, b), par.jvp(loss, (a, b), (b, a))[1], second

    host = definite(dtype, 7), values(1, (7, 7), dtype)
    expected = derivatives(*host)
    found = derivatives(*(LAYOUTS[layout](device, x) for x in host))
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(np.asarray(ours), theirs, 1e-8, 1e-9 * abs(theirs).max())


@pytest.mark.filterwarnings("error:par.function")
def test_a_replay_pivots_by_its_own_values(device):
    def f(a):
        return linalg.solve(a, a @ a.T), linalg.slogdet(a)[1]

    traced = par.function(f)
    for seed in range(3):
        assert_matches(traced(device.distribute(a := values(seed, (N, N)))), f(a))


@pytest.mark.long
@pytest.mark.parametrize("name", ["@", "cholesky", "solve"])
def test_a_device_receives_less_as_devices_are_added(monkeypatch, name):
    monkeypatch.setattr(grid, "LEAST_BLOCK", 4)
    spd, usual = definite(n=256), exchange.carry
    call = {
        "@": lambda x: x @ x,
        "cholesky": linalg.cholesky,
        "solve": lambda x: linalg.solve(x, spd[0]),
    }[name]

    def most_received(count):
        received = np.zeros(count)

        def counting(device, note, sends, receives, *rest):
            for source, dest, array in receives:
                received[dest] += array.nbytes * (source != dest)
            usual(device, note, sends, receives, *rest)

        x = par.ParallelDevice(count).distribute(spd)
        with monkeypatch.context() as patch:
            for module in (exchange, passing):
                patch.setattr(module, "carry", counting)
            result = call(x)
        assert_matches(result, call(spd))
        return received.max() / spd.nbytes

    few, more, many = map(most_received, (4, 16, 64))
    print(name, few, more, many)
    assert many < 0.7 * more and more < 0.7 * few
