"""Derivatives of SciPy's special functions. This is imported only once the program uses SciPy."""

import math
from typing import Any

import numpy as np
from scipy import special as sp

from parallel_device.autodiff.primitives import Value, apply_like
from parallel_device.autodiff.rules.elementwise import elementwise_rule
from parallel_device.autodiff.rules.table import CONSTANT, RULES, unsupported
from parallel_device.core.op import primitive
from parallel_device.core.types import Part

ERF_SLOPE, GAUSS = 2 / math.sqrt(math.pi), 1 / math.sqrt(2 * math.pi)


@primitive(no_alias=True, on_host=True)
def polygamma(x: Part, order: int) -> Part:
    return sp.polygamma(order, x)[()]


def _polygamma(x: Value, order: int) -> Value:
    if x.dtype.kind == "c":
        raise unsupported("digamma of a complex value")
    return apply_like(x, polygamma, x, order)


def _digamma_gap(x: Value, y: Value) -> Value:
    return sp.digamma(x) - sp.digamma(x + y)


def _gamma_density(a: Value, x: Value) -> Value:
    return np.exp(sp.xlogy(a - 1, x) - x - sp.gammaln(a))


def _ratio(x: Value, y: Value) -> Value:
    """x / y, and 0 where both are."""
    return x / np.where((x == 0) & (y == 0), 1, y)


def _bessel(function: np.ufunc, below: float, above: float) -> list[Any]:
    """By the argument, from the neighbouring orders. There is none by the order."""
    return [None, lambda g, x, y: g * (below * function(x - 1.0, y) + above * function(x + 1.0, y))]


def _of_whole_order(partials: list[Any]) -> list[Any]:
    return [None, lambda g, x, y: partials[1](g, np.trunc(x), y)]


# As `elementwise.PARTIALS`. Orders are never differentiated by.
PARTIALS: dict[str, list[Any]] = {
    "erf": [lambda g, x: g * ERF_SLOPE * np.exp(-x * x)],
    "erfc": [lambda g, x: g * -ERF_SLOPE * np.exp(-x * x)],
    "erfinv": [lambda g, out: g / ERF_SLOPE * np.exp(out * out)],
    "erfcinv": [lambda g, out: g / -ERF_SLOPE * np.exp(out * out)],
    "ndtr": [lambda g, x: g * GAUSS * np.exp(-x * x / 2)],
    "ndtri": [lambda g, out: g / GAUSS * np.exp(out * out / 2)],
    "expit": [lambda g, out, x: g * out * sp.expit(-x)],
    "log_expit": [lambda g, x: g * sp.expit(-x)],
    "logit": [lambda g, x: g / (x * (1 - x))],
    "xlogy": [lambda g, y: g * np.log(y), lambda g, x, y: g * _ratio(x, y)],
    "xlog1py": [lambda g, y: g * np.log1p(y), lambda g, x, y: g * _ratio(x, 1 + y)],
    "gamma": [lambda g, out, x: g * out * sp.digamma(x)],
    "gammaln": [lambda g, x: g * sp.digamma(x)],
    "loggamma": [lambda g, x: g * sp.digamma(x)],
    "gammasgn": [CONSTANT],
    "digamma": [lambda g, x: g * _polygamma(x, 1)],
    "gammainc": [None, lambda g, x, y: g * _gamma_density(x, y)],
    "gammaincc": [None, lambda g, x, y: -g * _gamma_density(x, y)],
    "beta": [
        lambda g, out, x, y: g * out * _digamma_gap(x, y),
        lambda g, out, x, y: g * out * _digamma_gap(y, x),
    ],
    "betaln": [lambda g, x, y: g * _digamma_gap(x, y), lambda g, x, y: g * _digamma_gap(y, x)],
    "j0": [lambda g, x: -g * sp.j1(x)],
    "j1": [lambda g, x: g * (sp.j0(x) - sp.jv(2, x)) / 2],
    "y0": [lambda g, x: -g * sp.y1(x)],
    "y1": [lambda g, out, x: g * (sp.y0(x) - out / x)],
    "i0": [lambda g, x: g * sp.i1(x)],
    "i1": [lambda g, x: g * (sp.i0(x) + sp.iv(2, x)) / 2],
    "k0": [lambda g, x: -g * sp.k1(x)],
    "k1": [lambda g, out, x: -g * (sp.k0(x) + out / x)],
    "i0e": [lambda g, out, x: g * (sp.i1e(x) - np.sign(x) * out)],
    "i1e": [lambda g, out, x: g * ((sp.i0e(x) + sp.ive(2, x)) / 2 - np.sign(x) * out)],
    "k0e": [lambda g, out, x: g * (out - sp.k1e(x))],
    "k1e": [lambda g, out, x: g * (out - sp.k0e(x) - out / x)],
    "jv": _bessel(sp.jv, 0.5, -0.5),
    "yv": _bessel(sp.yv, 0.5, -0.5),
    "yn": _of_whole_order(_bessel(sp.yv, 0.5, -0.5)),
    "iv": _bessel(sp.iv, 0.5, 0.5),
    "kv": _bessel(sp.kv, -0.5, -0.5),
    "kn": _of_whole_order(_bessel(sp.kv, -0.5, -0.5)),
    "hankel1": _bessel(sp.hankel1, 0.5, -0.5),
    "hankel2": _bessel(sp.hankel2, 0.5, -0.5),
    "kve": [None, lambda g, out, x, y: g * (out - (sp.kve(x - 1.0, y) + sp.kve(x + 1.0, y)) / 2)],
    "ive": [None, lambda g, out, x, y: _scaled_iv_back(g, out, x, y)],
}


def _scaled_iv_back(g: Value, out: Value, order: Value, x: Value) -> Value:
    if x.dtype.kind == "c":  # its scale, exp(-|x.real|), isn't holomorphic
        raise unsupported("ive of a complex value")
    return g * ((sp.ive(order - 1.0, x) + sp.ive(order + 1.0, x)) / 2 - np.sign(x) * out)


RULES.update({getattr(sp, name): elementwise_rule(each) for name, each in PARTIALS.items()})
RULES[polygamma.rule_key] = elementwise_rule([lambda g, x, y: g * _polygamma(x, y + 1)])
