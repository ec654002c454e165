"""`par.function`: which program serves a call."""

import functools
import types
from typing import Any

import numpy as np
import optree

from collectives.backend import assign, on_gpu, warn
from parallel_device.core.arguments import substitute
from parallel_device.core.context import LAYERS, LOCAL_VIEW, setting
from parallel_device.core.dispatch import apply
from parallel_device.core.host_transfer import to_host_value
from parallel_device.core.primitives import alias
from parallel_device.core.tensor import ParallelTensor, version_of
from parallel_device.core.types import WEAK, Function
from parallel_device.spmd.default_device import DefaultDevice
from parallel_device.tracing.bindings import Bindings
from parallel_device.tracing.program import Program
from parallel_device.tracing.tracer import Tracer

MOST_PROGRAMS = 32
RETRACES_TO_WARN = 8  # in a row, with no replay between


def _tensor_key(tensor: ParallelTensor) -> tuple[object, ...]:
    parts, storage = tensor._parts, tensor._storage
    first, varying = parts[0], tensor._varying or (storage is not None and storage.varying)
    if type(first) in WEAK:
        return type(first), varying
    shapes = first.shape if len(parts) == 1 else tuple([part.shape for part in parts])
    return first.dtype, shapes, varying


def _static_key(value: object) -> tuple[object, ...]:
    """1, 1.0 and True are equal but trace differently; so do 0.0 and -0.0."""
    if isinstance(value, float | complex):
        return type(value), repr(value)
    if isinstance(value, slice):
        return slice, value.start, value.stop, value.step
    return type(value), frozenset(value) if isinstance(value, set) else value


def _examine(
    leaves: list[Any], default: DefaultDevice
) -> tuple[list[Any], list[Any], dict[int, Any]]:
    """The leaves' part of the signature, and their tensors. Host arrays are replaced by tensors in
    `leaves`, and returned by position."""
    key, tensors, hosts = [], [], {}
    for index, leaf in enumerate(leaves):
        if type(leaf) is not ParallelTensor:
            if not (isinstance(leaf, (np.ndarray, np.number)) or on_gpu(leaf)):
                key.append(_static_key(leaf))
                continue
            hosts[index] = leaf
            leaf = leaves[index] = default.tensor(leaf)
        tensors.append(leaf)
        key.append(_tensor_key(leaf))
    memories = [tensor._storage or id(tensor) for tensor in tensors]
    if len(set(memories)) < len(memories):  # a write to one argument reaches another
        key.append(tuple(map(memories.index, memories)))
    return key, tensors, hosts


def _copy_back(given: Any, changed: Any) -> None:
    """Repeat, in the caller's containers, what the function did to its copies of them."""
    if type(given) is not type(changed) or not isinstance(given, tuple | list | dict):
        return
    old, new = (x if isinstance(x, dict) else dict(enumerate(x)) for x in (given, changed))
    for key in old.keys() & new.keys():
        _copy_back(old[key], new[key])
        if isinstance(old[key], list | dict) and type(old[key]) is type(new[key]):
            new[key] = old[key]
    if isinstance(given, list):
        given[:] = new.values()
    elif isinstance(given, dict):
        given.clear()
        given.update(new)


class TracedFunction:
    """A function that is recorded once for each signature. `print` shows its programs."""

    def __init__(self, f: Function) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._name = f, getattr(f, "__name__", "a function")
        self._programs: dict[Any, Program | None] = {}  # None stays eager; the newest is last
        self._retraces = 0
        self._warned: set[str] = set()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __str__(self) -> str:
        programs = [str(program) for program in list(self._programs.values()) if program]
        return "\n\n".join(programs) or f"<par.function {self._name}: nothing recorded>"

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(f"par.function: {self._name} {text}", UserWarning)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        nest: Any = (args, kwargs) if kwargs else args
        leaves: list[Any]
        leaves, spec = optree.tree_flatten(nest)
        default = DefaultDevice(leaves)
        # Each `device.run` has new seats, and a program belongs to its device.
        if default.device is LOCAL_VIEW.get():
            return self._f(*args, **kwargs)
        key, tensors, hosts = _examine(leaves, default)
        signature = (default.device, spec, bool(kwargs), *key)
        try:
            program = self._programs.get(signature)
        except TypeError as error:
            self._warn_once("eager", f"runs eagerly: an argument can't be compared ({error}).")
            return self._f(*args, **kwargs)
        if program is None and signature in self._programs:
            return self._f(*args, **kwargs)
        if program and not (hosts or default.plain or LAYERS.get()) and program.is_current():
            self._retraces = 0
            return program.replay(tensors)
        with default.entered():
            if not program or not program.is_current():
                result = self._record(signature, nest, leaves, default)
            elif not LAYERS.get():
                self._retraces = 0
                result = program.replay(tensors)
            elif program.differentiable:
                result = program.interpret(tensors)
            else:
                return self._f(*args, **kwargs)
        for index, host in hosts.items():
            if version_of(leaves[index]):
                assign(host, to_host_value(leaves[index], "A write into a host array"))
        return default.results(result)

    def _record(self, signature: Any, given: Any, leaves: list[Any], default: DefaultDevice) -> Any:
        spec, keywords = signature[1:3]
        tracer, originals, inputs, own = Tracer(default.device), {}, [], []
        for leaf in leaves:
            if type(leaf) is ParallelTensor:
                # A tensor of its own, to tell it from the same one closed over or passed twice.
                stand_in = apply(alias, (leaf,))
                originals[id(stand_in)] = leaf
                inputs.append((tracer.define(stand_in, "x"), stand_in, version_of(stand_in)))
            own.append(stand_in if type(leaf) is ParallelTensor else leaf)
        rebuilt = spec.unflatten(own)
        args, kwargs = rebuilt if keywords else (rebuilt, {})
        bindings = Bindings(self._f, [leaf for leaf in own if type(leaf) is not ParallelTensor])
        with setting(LAYERS, (*LAYERS.get(), tracer)):
            result = self._f(*args, **kwargs)
        after: list[Any]
        after, shape = optree.tree_flatten(rebuilt)
        if shape != spec or any(a is not b for a, b in zip(after, own)):
            tracer.give_up("changes a list or dict that it is given, when called")
            changed = substitute(rebuilt, lambda item: originals.get(id(item), item))
            _copy_back(given, default.results(changed))
        program = None if tracer.obstacle else Program(tracer, inputs, result, bindings)
        self._programs.pop(signature, None)
        self._programs[signature] = None if tracer.obstacle else program
        if full := len(self._programs) > MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        self._retraces += 1
        if tracer.obstacle:
            self._warn_once(
                "eager", f"{tracer.obstacle}, so it can't be replayed, and stays eager."
            )
        elif full or self._retraces >= RETRACES_TO_WARN:
            self._warn_once(
                "retrace",
                "keeps being traced anew, for new signatures. Pass numbers that change "
                "as arrays (np.float32(rate)), and keep the shapes the same.",
            )
        return substitute(result, lambda item: originals.get(id(item), item))


def function(f: Function) -> Function:
    """Record `f` at its first call with each signature, and replay that as straight-line code.

    A replay repeats writes, random draws and collectives, and reads closed-over tensors afresh.
    Other Python values and side effects belong to the first call.
    """
    if not callable(f):
        raise TypeError(f"par.function takes a function, not {type(f).__name__}.")
    return TracedFunction(f)
