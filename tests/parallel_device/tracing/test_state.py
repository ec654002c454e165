"""A replay gives the eager result, or the function stays eager with one warning."""

import copy
import dataclasses
import logging
import random
import textwrap
import warnings
from types import SimpleNamespace

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collectives
import parallel_device as par
import parallel_device.numpy as np
from tests.support import Runs

STATE = """
class Box:
    gain = 1.5
    def __init__(self):
        self.m, self.steps, self.rate, self.on = np.zeros(3), 0, 0.5, True
        self.layers, self.table = [SimpleNamespace(w=np.ones(3))], {"k": np.full(3, 2.0)}
    def push(self, g):
        self.m = 0.5 * self.m + g
        return self.m
    @property
    def scaled(self):
        return self.rate * self.gain

def closure():
    total, step = np.zeros(3), 1.0
    def add(x):
        nonlocal total
        total = total + step * x
        return total
    def set_step(value):
        nonlocal step
        step = value
    return add, set_step

def helper(x):
    return x * scale + shared

box, scale, shared, host, log = Box(), 2.0, np.arange(3.0), numpy.ones(3), []
add, set_step = closure()
host_rng, rng = numpy.random.default_rng(1), np.random.default_rng(2)
numpy.random.seed(3), random.seed(4)
"""
INSIDE = """
y = y * box.rate | y = y + box.push(y) | y = helper(y) | y = y + add(x) | y = y * box.scaled
y = y + host | y = y * host.sum() | y = y if box.on else -y | y = y + box.layers[-1].w
box.steps += 1; y = y / box.steps | box.m += y | box.m, shared = shared, box.m | shared = y + 1
box.table["k"] = box.table["k"] + x; y = y * box.table["k"] | y = y + sum(box.table.values())
y = y + host_rng.random(3) | y = y + rng.random(3) | y = y + numpy.random.rand() | log.append(1)
y = y * random.random() | y = y + len(log) | host[0] += 1 | box.on = not box.on | x += 1
box.layers.append(SimpleNamespace(w=y)) | box.layers[0].w = y | y = y + getattr(box, "extra", 0)
y = y + np.random.default_rng(int(scale)).random(3) | box.rate = 0.25 | y = y + arg.m * arg.rate
"""
BETWEEN = """
pass | pass | pass | box.rate += 0.125 | scale += 1 | host += 1 | host = host * 2 | shared += 1
shared = shared * 2 | shared = box.m | box.on = not box.on | box.m = box.m + 1 | box = Box()
box.layers[0].w = np.full(3, 5.0) | box.layers.append(SimpleNamespace(w=shared)) | set_step(3.0)
box.table["j"] = shared | Box.gain += 1 | box.gain = 7 | box.extra = 3 | log.clear() | x = shared
rng = np.random.default_rng(5) | host_rng.random() | x = x[::-1] | x = x.astype("f4")
box.steps = 0
"""


def some_of(text, most):
    choices = text.strip().replace("\n", " | ").split(" | ")
    return st.lists(st.sampled_from(choices), min_size=1, max_size=most)


def history(wrap, inside, between):
    """Every value that a program has after each call."""
    space = {"np": np, "numpy": numpy, "random": random, "SimpleNamespace": SimpleNamespace}
    body = textwrap.indent("\n".join(["global shared", "y = x * 1", *inside, "return y"]), "    ")
    exec(f"{STATE}\nx = np.arange(1.0, 4)\ndef step(x, arg):\n{body}", space)
    step, seen = wrap(space["step"]), []
    for statement in ["pass", "pass", *between, "pass", "pass"]:
        exec(statement, space)
        result, box = step(space["x"], space["box"]), space["box"]
        arrays = [result, box.m, box.layers[0].w, *map(space.get, ("x", "shared", "host"))]
        seen.append([box.steps, box.on, box.rate, *((a.dtype, a.tolist()) for a in arrays)])
    return seen


@pytest.mark.slow
@settings(max_examples=400)
@given(some_of(INSIDE, 4), some_of(BETWEEN, 5))
def test_stateful_programs_equal_eager(inside, between):
    with par.ParallelDevice(2), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert history(par.function, inside, between) == history(lambda f: f, inside, between)
    assert sum("stays eager" in str(warning.message) for warning in caught) <= 1


class Adam:
    def __init__(self, steps):
        self.steps, self.m, self.v = steps, np.zeros(2), np.zeros(2)

    def update(self, w, g):
        self.steps += 1
        self.m, self.v = 0.9 * self.m + 0.1 * g, 0.99 * self.v + 0.01 * g * g
        return w - self.m / (1 - 0.9**self.steps) / np.sqrt(self.v)


def descend(wrap, steps):
    optimizer, w, traces = Adam(steps), np.ones(2), Runs()

    @wrap
    def step(w):
        traces.note()
        return optimizer.update(w, par.grad(lambda w: (w**4).sum())(w))

    return [(w := step(w)).tolist() for _ in range(6)], len(traces)


def test_an_optimizer_that_rebinds_its_tensors_is_replayed(device):
    values, traces = descend(par.function, np.array(0))
    numpy.testing.assert_allclose(values, descend(lambda f: f, 0)[0])
    assert traces <= 2


def test_a_number_that_it_changes_keeps_it_eager_and_is_named(device):
    with pytest.warns(UserWarning, match=r"stays eager.*optimizer\.steps") as caught:
        assert descend(par.function, 0) == descend(lambda f: f, 0)
    assert len(caught) == 1


@dataclasses.dataclass(frozen=True)
class Options:
    fill: object


def bumped(x):
    y = np.ascontiguousarray(x)
    y += 1
    return y, x


def add_twice(a, b):
    a += 1
    return a + b


def in_place(x):
    y = x
    y += 1
    return x


SIGNATURES = {  # a function, and two sets of arguments that it must tell apart
    "dict order": (
        lambda parts: np.concatenate(list(parts.values())),
        lambda: [({"z": np.zeros(1), "a": np.ones(1)},), ({"a": np.ones(1), "z": np.zeros(1)},)],
    ),
    "layout": (bumped, lambda: [(np.zeros((2, 2)),), (np.zeros((2, 2)).T,)]),
    "scalar": (in_place, lambda: [(np.array(1.0),), (np.ones(1)[0],)]),
    "aliases": (add_twice, lambda: [(numpy.ones(2), numpy.ones(2)), (numpy.ones(2),) * 2]),
    "types inside": (lambda o: np.full(2, o.fill), lambda: [(Options(1),), (Options(1.0),)]),
    "signed zero": (lambda s: np.copysign(np.ones(1), s[0]), lambda: [((0.0,),), ((-0.0,),)]),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature_covers(name):
    f, calls = SIGNATURES[name]
    with par.ParallelDevice(2):
        traced = par.function(f)
        for ours, eager in zip(calls() + calls(), calls() + calls()):
            assert repr(np.asarray(traced(*ours))) == repr(np.asarray(f(*eager)))


def test_the_advice_on_changing_numbers_keeps_the_precision():
    with par.ParallelDevice(2):
        scale, w = par.function(lambda w, rate: w * rate), np.ones(2)
        with pytest.warns(UserWarning, match=r"np\.asarray\(rate, w\.dtype\)"):
            for step in range(1, 12):
                assert scale(w, 1 / step).tolist() == [1 / step] * 2
        assert scale(w, np.asarray(1 / 3, w.dtype)).tolist() == [1 / 3] * 2


ROUTES = {  # state, an expression of it, and a change
    "view": ("d = {'k': 1.0}; v = d.values()", "sum(v)", "d['k'] = 2.0"),
    "proxy": ("d = {'k': 1.0}; v = MappingProxyType(d)", "v['k']", "d['k'] = 2.0"),
    "set": ("v = {a}", "sum(each.k for each in v)", "a.k = 2.0"),
    "object array": ("v = numpy.array([a])", "v[0].k", "a.k = 2.0"),
    "overload": ("v = singledispatch(abs); v.register(A, lambda _: a.k)", "v(A())", "a.k = 2.0"),
    "equality": ("D = make_dataclass('D', 'n'); v, w = D(1), D(1)", "(v == w)", "v.n = 2"),
    "special method": ("A.__call__ = lambda _: 1.0", "a()", "A.__call__ = lambda _: 2.0"),
    "attribute dict": ("v = AttributeDict(k=1.0)", "v.k", "v['k'] = 2.0"),
    "identity": ("v = np.ones(2)", "(2.0 if x is v else 1.0)", "x = v"),
    "id": ("v = np.ones(2); d = {id(x): 1.0, id(v): 2.0}", "d[id(x)]", "x = v"),
    "thread-local": ("v = local(); v.k = 1.0", "v.k", "v.k = 2.0"),
    "try": ("", "regular(np.diag(x))", "x = -x"),
    "traced special method": ("A.__call__ = par.function(lambda s: s.k)", "a()", "A.k = 2.0"),
    "partial special method": ("A.__call__ = partialmethod(lambda s: s.k)", "a()", "A.k = 2.0"),
    "repr": ("A.__repr__ = lambda s: str(s.k)", "float(repr(a))", "A.k = 2.0"),
    "str": ("A.__repr__ = lambda s: str(s.k)", "float(str(a))", "A.k = 2.0"),
    "f-string": ("v = make_dataclass('V', ['n'])(1)", "np.log(len(f'{v}'))", "v.n = 10"),
    "percent": ("import argparse; v = argparse.Namespace(n=1)", "len('%s' % v)", "v.n = 10"),
    "constructor": ("A.__init__ = lambda s: k; k = 1.0", "a.__init__()", "k = 2.0"),
    "type": ("A.__init__ = lambda s: setattr(s, 'n', k); k = 1.0", "type(a)().n", "k = 2.0"),
    "class method": ("v = Made()", "v.anew().n", "A.k = 2.0"),
    "logger": ("v = logging.Logger('v', 10)", "v.isEnabledFor(10)", "v.level = 20; v._cache = {}"),
    "metaclass": ("class v(A, metaclass=Meta): pass", "v.twice", "v.k = 2.0"),
    "override": ("v = B()", "v.k", "B.k = 2.0"),
    "exchanged names": ("a.other = 0", "a.k", "del a.other; a.k = 2.0"),
    "exchanged dict": ("", "a.k", "a.__dict__ = {'k': 2.0}"),
    "exchanged class": ("B.k = 2.0", "a.k", "a.__class__ = B"),
    "new in a module": ("v = ModuleType('v')", "getattr(v, 'k', 1.0)", "v.k = 2.0"),
    "new on a function": ("v = lambda: 0", "getattr(v, 'k', 1.0)", "v.k = 2.0"),
    "on a function": ("v = lambda: 0; v.k = 1.0", "getattr(v, 'k')", "v.k = 2.0"),
    "on one of ours": ("v = par.function(abs); v.k = 1.0", "getattr(v, 'k')", "v.k = 2.0"),
    "module's getattr": ("v = ModuleType('v'); v.__getattr__ = lambda n: a.k", "v.n", "a.k = 2.0"),
    "hidden builtin": ("", "abs(1.0)", "abs = lambda n: 2.0"),
    "reloaded code": ("v = lambda: 1.0", "v()", "v.__code__ = (lambda: 2.0).__code__"),
    "reloaded default": ("v = lambda k=1.0: k", "v()", "v.__defaults__ = (2.0,)"),
    "eval": ("k = 1.0", "eval('k')", "k = 2.0"),
    "attrgetter": ("v = attrgetter('k')", "v(a)", "A.k = 2.0"),
    "ufunc": ("v = numpy.frompyfunc(lambda _: a.k, 1, 1)", "v(0)", "a.k = 2.0"),
    "cached array": ("v = cache(lambda: numpy.ones(2))", "v()", "v()[:] = 2"),
    "cached tensor": (
        "v = lru_cache(lambda n: np.ones(n))",
        "v(2)",
        "v.cache_clear(); v(2)[0] = 2",
    ),
    "array subclass": ("v = numpy.ones(2).view(Grid); v.k = 1.0", "v.k", "v.k = 2.0"),
    "its elements": ("v = numpy.ones(2).view(Grid)", "float(v[0])", "v[0] = 2"),
    "float subclass": ("class V(float): pass\nv = V(); v.k = 1.0", "v.k", "v.k = 2.0"),
    "fill value": ("v = numpy.ma.array([0.0], mask=1)", "v.filled()", "v.fill_value = 2"),
    "own iteration": ("v = Rows(k=1.0)", "v['k']", "v['k'] = 2.0"),
    "ragged": ("v = numpy.array([numpy.ones(2), None], object)", "v[0]", "v[0] = v[0] * 2"),
}
COMMON = """
import logging
from dataclasses import make_dataclass
from functools import cache, lru_cache, partialmethod, singledispatch
from operator import attrgetter
from threading import local
from types import MappingProxyType, ModuleType
import parallel_device as par
class A:
    k = 1.0
class B(A):
    pass
class Made:
    def __init__(self):
        self.n = A.k
    anew = classmethod(lambda kind: kind())
class Meta(type):
    twice = property(lambda kind: 2 * kind.k)
class Grid(numpy.ndarray):
    pass
class Rows(dict):
    __iter__ = lambda self: iter(numpy.ones((2, 2)))
class AttributeDict(dict):
    __getattr__ = dict.__getitem__
def regular(m):
    try:
        with np.errstate(all="ignore"):
            np.linalg.cholesky(m)
    except np.linalg.LinAlgError:
        return 2.0
    return 1.0
a, x = A(), np.ones(2)
"""


@pytest.mark.filterwarnings("ignore:par.function")
@pytest.mark.parametrize("route", ROUTES)
def test_a_change_is_seen_through(route):
    state, expression, change = ROUTES[route]
    with par.ParallelDevice(2):
        exec(
            f"{COMMON}{state}\nf = lambda x: x * {expression}", space := {"np": np, "numpy": numpy}
        )
        traced = par.function(space["f"])
        before = [traced(space["x"]).tolist() for _ in range(2)]
        exec(change, space)
        assert traced(space["x"]).tolist() == space["f"](space["x"]).tolist() != before[1]


def shown(counter):
    print(f"this is {counter.name}")
    return 2


@pytest.mark.parametrize(
    "expression",
    [
        "(numpy.ma.masked is not None)",
        "isinstance(counter.name, str)",
        "shown(counter)",
        "(lambda eval: (lambda: eval)())(1)",
        "counter.log.isEnabledFor(50)",
        "numpy.random.default_rng(1).random()",
        "copy.deepcopy(numpy.random.default_rng(1)).random()",
    ],
)
def test_what_only_resembles_a_change_is_replayed(expression):
    fields = {"name": "run", "step": 0, "log": logging.getLogger(__name__)}
    counter = dataclasses.make_dataclass("Counter", fields)(**fields)
    f = eval(
        f"lambda x: x * {expression}",
        {"numpy": numpy, "copy": copy, "counter": counter, "shown": shown},
    )
    with par.ParallelDevice(2):
        traced, x = par.function(f), np.arange(3.0)
        for counter.step in range(3):
            assert traced(x).tolist() == f(x).tolist()
    assert str(traced).count("def replay") == 1


def test_state_that_the_first_call_makes_is_kept_up():
    @par.function
    def add_up(x):
        add_up.total = getattr(add_up, "total", 0) + x
        return add_up.total

    with par.ParallelDevice(2):
        assert [add_up(np.ones(())).item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert "def replay" in str(add_up)


def test_a_length_that_comes_from_other_processes_names_its_collective():
    def work(comm):
        with par.ParallelDevice(1, comm=comm) as device:
            rows = par.function(lambda x: np.ones(len(par.all_gather(x) + 1)))
            return [len(rows(device.pack([numpy.ones(1 + n * comm.rank)]))) for n in (0, 1)]

    with pytest.warns(UserWarning, match="other devices give to all_gather"):
        assert collectives.run_threads(2, work) == [[2, 3]] * 2


@pytest.mark.parametrize(
    ("length", "replays"),
    [
        ("np.tanh(y @ w).shape[1]", True),
        ("y.T.shape[0]", True),
        ("y.sum(0).shape[0]", True),
        ("par.all_gather(w).shape[0]", True),
        ("(y + 1).shape[0]", False),
        ("y.T.shape[-1]", False),
        ("y.sum(1).shape[0]", False),
        ("y.ravel().shape[0]", False),
        ("y.size", False),
    ],
)
def test_only_a_length_that_other_processes_can_change_keeps_it_eager(length, replays, recwarn):
    def work(comm):
        with par.ParallelDevice(1, comm=comm) as device:
            space = {"np": np, "par": par}
            exec(f"def f(x, w):\n y = par.all_gather(x)\n return np.ones({length})", space)
            traced, w = par.function(space["f"]), np.ones((3, 5))
            for more in (0, 1, 1):
                x = device.pack([numpy.ones((2 + more * comm.rank, 3))])
                assert len(traced(x, w)) == len(space["f"](x, w))

    collectives.run_threads(2, work)
    assert any("stays eager" in str(each.message) for each in recwarn) != replays
