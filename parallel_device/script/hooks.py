"""Puts the hooks into NumPy, and onto the calls that must find the window empty.

Every script waits for this module's imports, so none of them imports `collectives`.
"""

import _imp
import atexit
import builtins
import contextlib
import gc
import io
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial, wraps
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType

import numpy as np

from parallel_device.fusion import _driver
from parallel_device.fusion.loops import errstate_variable, watched_errors
from parallel_device.script import (
    _window,
    creation_rules,
    inlined,
    modules,
    planner,
    rules,
    signatures,
    special,
    splits,
)
from parallel_device.script.compiling import COMPILER
from parallel_device.script.imports import when_imported
from parallel_device.script.report import Report

LARGE_FROM = 16_000  # elements from which a handle repays; see docs/scripts-performance.md
DEVICE_IS_MADE = threading.Event()
HAS_FINALIZER = threading.Event()  # a class of the script's has `__del__`
_IS_INSTALLED = threading.Event()
ERRSTATE = errstate_variable()


class Mode(IntEnum):
    """What a hook does besides passing real arrays on. The C code knows these by their numbers."""

    PLAIN = 0
    UFUNC = 1  # it is recorded
    VIEW = 2  # it reads no element of its first argument, and so needs no flush
    VIEW_IF_DENSE = 3  # the same, for a contiguous array and arguments that are only lengths
    CHEAP = 4  # with no further argument, its rule repays only on a larger array
    SPLIT = 5  # its rule returns what NumPy would, and so serves every caller
    JOINS = 6  # its first argument is a list or a tuple of arrays
    INLINED = 7  # its rule is NumPy's own code, and so takes no argument that could override it
    FILES = 8  # its rule serves the device, whatever the arguments are
    FOLLOWED = 9  # its rule is called afterwards, with the result and the first argument
    GIVES_REAL = 10  # NumPy insists on a real array for its result
    BARRIER = 11  # it flushes first, so that times and the order of warnings are true
    FILTERS = 12  # that, and it may change the warning filters


class Makes(IntEnum):
    """The most elements that a function can make of small arguments. If that is large, the call is
    offered to the device, and then to its rule. The C code knows these by their numbers."""

    NONE = 0
    PRODUCT = 1  # of its integers and of its arrays' sizes
    SQUARE = 2  # of that
    RANGE = 3  # a float counts too, or its reciprocal


MODES = {
    **dict.fromkeys(
        """transpose swapaxes moveaxis squeeze expand_dims flip fliplr flipud broadcast_to diagonal
        view real imag shape ndim size empty_like zeros_like ones_like full_like iscomplexobj
        isrealobj result_type permute_dims matrix_transpose rollaxis rot90 atleast_1d atleast_2d
        atleast_3d split array_split hsplit vsplit dsplit""".split(),
        Mode.VIEW,
    ),
    **dict.fromkeys("reshape ravel asarray asanyarray".split(), Mode.VIEW_IF_DENSE),
    **dict.fromkeys("sum mean var std max min amax amin any all copy array".split(), Mode.CHEAP),
    **dict.fromkeys(
        "concatenate concat stack vstack hstack dstack column_stack".split(), Mode.JOINS
    ),
    **dict.fromkeys(inlined.NAMES, Mode.INLINED),
}
# NumPy's plain Python functions that make arrays. Any other takes a handle as a library does.
MAKERS = "ones full eye identity indices fromfunction tri load loadtxt genfromtxt require".split()
MAKES = {
    **dict.fromkeys(
        """zeros ones empty full zeros_like ones_like empty_like full_like linspace logspace
        meshgrid indices tile outer kron dot matmul inner tensordot einsum __getitem__""".split(),
        Makes.PRODUCT,
    ),
    **dict.fromkeys("eye identity tri diag diagflat".split(), Makes.SQUARE),
    "arange": Makes.RANGE,
}
NO_DRAWS = "shuffle permuted permutation bytes spawn seed get_state set_state".split()
RULES = splits.RULES | rules.RULES | creation_rules.RULES | inlined.RULES
CLOCKS = "time perf_counter monotonic process_time thread_time clock_gettime".split()
BARRIERS = {
    time: [*CLOCKS, *(f"{name}_ns" for name in CLOCKS), "sleep"],
    builtins: ["print", "input"],
    io.TextIOWrapper: ["write"],
    sys: ["exit", "__excepthook__"],
    os: ["times", "_exit", "abort", "execv", "execve"],
    warnings: ["warn", "_showwarnmsg"],
    contextlib.redirect_stderr.__base__: ["__enter__", "__exit__"],
}
FILTERS = {  # the private ones also serve a script that has imported the public ones already
    warnings: ["_add_filter", "_filters_mutated", "resetwarnings"],
    warnings.catch_warnings: ["__enter__", "__exit__"],
}


def errors_to_watch() -> int:
    """The floating-point errors that warn. -1 if no op may be put off: an error could raise, or
    the script could look for its warning at once."""
    modes = np.geterr()
    raises = any(
        action == "error" and issubclass(RuntimeWarning, category)
        for action, _, category, *_ in getattr(warnings, "_get_filters", lambda: warnings.filters)()
    )
    is_recorded = not isinstance(warnings._showwarnmsg_impl, FunctionType)  # type: ignore[attr-defined]
    if not {*modes.values()} <= {"warn", "ignore"} or modes["under"] != "ignore":
        return -1
    errors = watched_errors(modes)
    return -1 if errors and (raises or is_recorded) else errors


def _hook(owner: object, name: str, mode: Mode | None = None, makes: Makes | None = None) -> object:
    function = vars(owner)[name]
    if mode is None:
        mode = Mode.UFUNC if isinstance(function, np.ufunc) else MODES.get(name, Mode.PLAIN)
    hook = _window.hook(function, mode, RULES.get(function), makes or MAKES.get(name, Makes.NONE))
    if type(function) is FunctionType:
        setattr(owner, name, hook)
    return hook


def _hook_namespace(module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        if type(value) is FunctionType:
            is_wanted = name in MAKERS
        else:  # a bound method is hooked with its class
            is_wanted = hasattr(value, "__qualname__") or isinstance(value, np.ufunc)
            is_wanted = is_wanted and callable(value) and not isinstance(value, type | MethodType)
        if is_wanted and not name.startswith("_"):
            _hook(module, name)


def _hook_random(module: ModuleType) -> None:
    """Not every method of a generator can be hooked in place, and none may be passed by: NumPy's
    `shuffle` would repeat the rows of a handle."""
    RULES.update({vars(module.Generator)[name]: rule for name, rule in splits.DRAWS.items()})
    for cls in (module.Generator, module.RandomState):
        for name in [x for x, method in vars(cls).items() if x[0] != "_" and callable(method)]:
            makes = Makes.NONE if name in NO_DRAWS else Makes.PRODUCT
            _window.set_method(cls, name, _hook(cls, name, makes=makes))
    for name, method in list(vars(module).items()):
        if type(method) is MethodType and type(method.__self__) is module.RandomState:
            setattr(module, name, getattr(method.__self__, method.__name__))
    _hook_namespace(module)


def _hook_gufuncs(rule: Callable[..., object], module: ModuleType) -> None:
    for gufunc in (each for each in vars(module).values() if isinstance(each, np.ufunc)):
        _window.hook(gufunc, Mode.SPLIT, partial(rule, gufunc))


def _hook_numpy() -> None:
    # Without `__array_function__`, NumPy's functions take a handle in a list for a buffer.
    protocols = ("__array_function__", "__array_ufunc__")
    for name, method in vars(np.ndarray).items():
        if type(method) is MethodDescriptorType and name not in protocols:
            _window.set_method(_window.LazyArray, name, _hook(np.ndarray, name))
    for name in ("reduce", "accumulate", "reduceat", "outer", "at"):
        _hook(np.ufunc, name)
    _hook(np, "nditer")
    for grid in (type(np.mgrid).__base__, type(np.r_).__base__):
        _hook(grid, "__getitem__")
    for name in ("numpy", "numpy.linalg", "numpy.fft"):
        when_imported(name, _hook_namespace)
    when_imported("numpy.fft._pocketfft_umath", partial(_hook_gufuncs, splits.transform))
    when_imported("numpy.linalg._umath_linalg", partial(_hook_gufuncs, splits.stacked))
    when_imported("scipy.special", special.admit)
    when_imported("numpy.random", _hook_random)


def _guard_extension(_: object, module: ModuleType) -> None:
    package = str(getattr(module, "__name__", "")).partition(".")[0]
    if package not in ("numpy", *modules.LIBRARIES) and package not in sys.stdlib_module_names:
        _window.guard_extension(module)


def _note_class(cls: object, body: FunctionType) -> None:
    """A class of the script's may return a handle from `__array__`."""
    if not isinstance(cls, type) or vars(cls).keys().isdisjoint(("__array__", "__del__")):
        return
    if modules.classify(body.__globals__) is modules.Caller.SCRIPT:
        if "__del__" in vars(cls):
            HAS_FINALIZER.set()
        if type(method := vars(cls).get("__array__")) is FunctionType:
            _window.set_method(cls, "__array__", _window.hook(method, Mode.GIVES_REAL, None))


def _hook_other_code() -> None:
    _window.hook(_imp.exec_dynamic, Mode.FOLLOWED, _guard_extension)
    _window.hook(builtins.__build_class__, Mode.FOLLOWED, _note_class)
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and str(vars(module).get("__file__")).endswith(".so"):
            _guard_extension(None, module)


def _stop_at_first_device(own: object, module: ModuleType) -> None:
    """`par` tells a host array by its exact type, wherever a traced function can reach one. Each of
    its calls has a device, if only that for plain arrays, so there are no handles from then on."""
    usual = module.BaseParallelDevice.__init__
    # In a notebook, `par` may have been used before the extension was loaded.
    if not own and any(issubclass(type(x), module.BaseParallelDevice) for x in gc.get_objects()):
        DEVICE_IS_MADE.set()

    @wraps(usual)
    def stop_and_init(*args: object, **kwargs: object) -> None:
        DEVICE_IS_MADE.set()
        _window.stop()
        usual(*args, **kwargs)

    module.BaseParallelDevice.__init__ = stop_and_init


def _at_exit() -> None:
    _window.stop()
    COMPILER.finish()


def _before_fork() -> None:
    _window.flush()
    COMPILER.before_fork()


def _numpy_elides() -> bool:
    """Whether NumPy writes a result over a large temporary, whose layout it then has. It can't
    where the C library gives it no plain backtrace, as with musl or a sanitizer."""
    shape = (128, 256)
    return bool((np.zeros(shape, order="F") + np.zeros(shape)).flags.f_contiguous)


def install(
    threads: int,
    reports: bool = False,
    file_rules: Mapping[Callable[..., object], Callable[..., object]] = {},
    device: object = None,
) -> Report | None:
    """Hook NumPy, once and for good. The last two are the controller's."""
    if _IS_INSTALLED.is_set():
        return None
    _IS_INSTALLED.set()
    report = Report() if reports else None
    _window.configure(
        driver=_driver.api,
        threads=threads,
        classify=modules.classify,
        errors_to_watch=errors_to_watch,
        errstate=ERRSTATE,
        signature=signatures.signature,
        plan=planner.plan,
        charge=report.charge if report else None,
        joining=special.JOINING,
        elides=_numpy_elides(),
    )
    for function, rule in file_rules.items():
        _window.hook(function, Mode.FILES, rule)
    _hook_numpy()
    _hook_other_code()
    _driver.pool_watch_python()
    for mode, calls in ((Mode.BARRIER, BARRIERS), (Mode.FILTERS, FILTERS)):
        for owner, names in calls.items():
            for name in names:
                _hook(owner, name, mode)
    when_imported("parallel_device.core.base_device", partial(_stop_at_first_device, device))
    if report:
        atexit.register(report.show)
    atexit.register(_at_exit)
    os.register_at_fork(before=_before_fork, after_in_child=_window.after_fork)
    return report


def start(distribute_from: int) -> None:
    """From now on, record and fuse the script's ops on large arrays."""
    if not DEVICE_IS_MADE.is_set():
        _window.start(min(LARGE_FROM, distribute_from))
        _driver.pool_enter()
