"""Complex values follow PyTorch's convention. `test_rules` checks each rule on them."""

import numpy
import pytest

import parallel_device as par
import parallel_device.numpy as np
from tests.support import assert_same, values

Z = values(0, (5, 4), complex)


def test_the_gradient_points_uphill(device):
    for z in (np.array(Z), device.distribute(Z), np.array(Z, "c8")):
        gradient = par.grad(lambda z: (abs(z - 1j) ** 2).sum() + z.imag.sum())(z)
        assert_same(numpy.asarray(gradient), (2 * (Z - 1j) + 1j).astype(z.dtype))
    shares = par.grad(lambda w: par.all_reduce((w * device.shard(Z)).real.sum()))(np.array(1j))
    assert_same(numpy.asarray(shares), numpy.asarray(Z.sum().conj()))


def test_vjp_conjugates_and_jvp_doesnt():
    assert_same(par.vjp(np.exp, Z)[1](Z)[0], Z * numpy.exp(Z).conj())
    assert_same(par.jvp(np.exp, (Z,), (Z,))[1], Z * numpy.exp(Z))
    assert_same(par.vjp(lambda x: 2j * x, Z.real)[1](Z)[0], 2 * Z.imag)


def test_a_custom_backward_takes_and_gives_gradients():
    square = par.custom_gradient(lambda z: (z * z, lambda g: g * (2 * z).conj()))
    par.check_gradients(lambda z: np.sin(square(z * 1j)), (Z / 3,), order=2)


@pytest.mark.parametrize(
    "code",
    [
        "z.sum()",
        "np.linalg.svd(z, False)[0].real.sum()",
        "np.linalg.eigh(z[:4])[1].real.sum()",
        "np.linalg.svd(z[:, :2].real)[0].sum()",
        "np.linalg.pinv(z, 0.5).real.sum()",
    ],
)
def test_a_loss_that_has_no_gradient_is_refused(code):
    with pytest.raises(TypeError, match=r"must be real|arbitrary|cut off"):
        par.grad(lambda z: eval(code))(Z)


def test_equal_singular_values_matter_only_if_their_vectors_are_used():
    a = numpy.outer(Z.real[:, 0], Z.imag[0])
    leading = par.grad(lambda a: (np.linalg.svd(a)[0][:, 0] ** 4).sum())(a)
    assert numpy.isfinite(leading).all()
    assert numpy.isnan(par.grad(lambda a: (np.linalg.svd(a)[0] ** 4).sum())(numpy.eye(3))).any()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_refusals_hold_at_any_size(dtype):
    blur = numpy.exp(-(numpy.subtract.outer(*[numpy.arange(100)] * 2) ** 2) / 8).astype(dtype)
    with pytest.raises(TypeError, match="cut off"):
        par.grad(lambda a: np.linalg.lstsq(a, blur[0], 1e-3)[0].sum())(blur)
    with pytest.raises(TypeError, match="arbitrary"):
        par.grad(lambda a: np.linalg.qr(a, "complete")[0].sum())(values(0, (200, 90), dtype))


def test_what_a_loss_uses_is_judged_from_all_devices_shares(device):
    def loss(z):
        u, s, vh = np.linalg.svd(z, False)
        return abs(u * np.sqrt(s) @ vh - Z).sum()

    def leading(a):
        return (np.linalg.eigh(a.T @ a)[1][:, -1] ** 4).sum()

    for f, x in ((loss, Z), (leading, Z.real[:1])):
        assert_same(numpy.asarray(par.grad(f)(device.distribute(x))), numpy.asarray(par.grad(f)(x)))
