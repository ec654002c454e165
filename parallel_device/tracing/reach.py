"""Finds the Python state that a function can reach.

It starts at the function and at its arguments. From a function it follows the
globals and closed-over variables that its code names; from an object, class or module, the
attributes that any of that code names; from a container, everything. Each step is a `Slot`. Slots
are paths and not objects: `model.layers[0].w` is whatever is there at the next call.
"""

import argparse
import dataclasses
import io
import logging
import operator
import queue
import sys
import threading
import types
from abc import ABC
from collections import deque
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Generic

import numpy as np

from collectives import Communicator
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.records import USED_WHOLE, is_record, leaves_in
from parallel_device.core.tensor import ParallelTensor
from parallel_device.core.types import Args, Kwargs
from parallel_device.distributed.array import DistributedArray
from parallel_device.distributed.mesh import Mesh
from parallel_device.distributed.sparse.array import DistributedSparseArray
from parallel_device.spmd.generators import Generator
from parallel_device.tracing import contents, slots
from parallel_device.tracing.contents import Snapshot
from parallel_device.tracing.distributed import require_unlinked
from parallel_device.tracing.guards import distributed_key, tensor_key
from parallel_device.tracing.holders import WRAPPERS, held_by
from parallel_device.tracing.names import CONSTRUCTORS, Use, keeps_text, names_in, raise_use
from parallel_device.tracing.outside import look_outside
from parallel_device.tracing.slots import ABSENT, Access, Kind, NotReplayable, Slot, read_attribute

MOST_SLOTS = 50_000
MOST_ARRAY_BYTES = 64 << 20  # of host arrays, which are compared at every call

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class that Python code makes has

# Their code has no state of the user's, but for what it closes over.
_STATELESS = {*sys.stdlib_module_names, "numpy", "ml_dtypes", "optree", "cupy", "scipy"}
_STATELESS |= {"collectives", "parallel_device"}
# They are watched only for their identity. Writing to the first two is an effect, like printing.
_OPAQUE: tuple[type, ...] = (
    *(io.IOBase, logging.Logger, types.CodeType),
    *(BaseParallelDevice, Communicator, Generator, Mesh, DistributedSparseArray),
)
# Code that names one of these may read attributes that it doesn't name.
_REFLECTION = frozenset(
    "getattr hasattr setattr vars dir __dict__ __getattribute__ asdict astuple attrgetter "
    "methodcaller getmembers format format_map tree_flatten tree_leaves tree_map".split()
)
# Special methods that an ordinary use of an object doesn't call, and the names by which code may.
_CALLED_BY = {
    **dict.fromkeys(CONSTRUCTORS, "replace __replace__ type __class__".split()),
    **dict.fromkeys("__getstate__ __setstate__ __reduce__".split(), ["deepcopy"]),
    **dict.fromkeys("__del__ __init_subclass__ __annotate__ __annotate_func__".split(), []),
    **{"__repr__": ["repr"], "__dir__": ["dir"], "__replace__": ["replace"]},
}
SEEDING = frozenset(("seed", "set_state", "setstate"))
_LEVELS = frozenset(("isEnabledFor", "getEffectiveLevel", "level"))  # of a logger
_NAMESPACES = (object, types.SimpleNamespace, argparse.Namespace)
_WRITTEN_IN_C = (
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.BuiltinFunctionType),
)


def _is_stateless(module: object) -> bool:
    return str(module).partition(".")[0] in _STATELESS


def _source_is_stateless(namespace: Mapping[str, Any]) -> bool:
    """Judge a module by name and place, as a user's file may have a standard module's name."""
    name, path = str(namespace.get("__name__")), str(namespace.get("__file__") or sys.base_prefix)
    standard = name.partition(".")[0] in sys.stdlib_module_names
    return _is_stateless(name) and (not standard or path.startswith(sys.base_prefix))


def _is_installed(namespace: Mapping[str, Any]) -> bool:
    return "site-packages" in str(namespace.get("__file__"))


def _is_users(kind: type) -> bool:
    if kind.__module__ == "builtins":  # where `exec` and `type` may also put one
        return bool(kind.__flags__ & _HEAP_TYPE)
    module = sys.modules.get(kind.__module__)
    stateless = _source_is_stateless(vars(module)) if module else _is_stateless(kind.__module__)
    return not stateless or dataclasses.is_dataclass(kind)


def _is_constant(value: object) -> bool:
    """Whether it can't change. An instance of a user's subclass of `float` can."""
    return contents.is_immutable(value) and not _is_users(type(value))


def _is_method(member: object) -> bool:
    """Whether using this member of a class may run Python code, however that has been wrapped."""
    is_called = callable(member) or hasattr(type(member), "__get__")
    return is_called and not isinstance(member, _WRITTEN_IN_C)


def _is_only_tensors(nest: object) -> bool:
    leaves = leaves_in(nest)
    return bool(leaves) and all(type(x) in (ParallelTensor, DistributedArray) for x in leaves)


def _shows_every_field(kind: type) -> bool:
    """Whether its `__repr__` is one that we don't read, and that shows all its attributes."""
    is_generated = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")
    return is_generated or issubclass(kind, types.SimpleNamespace | argparse.Namespace)


def _is_record(value: object) -> bool:
    """Whether an equal one, made anew for each call, is as good."""
    kind = type(value)
    if not all(_is_users(base) or base in (ABC, Generic) for base in kind.__mro__[:-1]):
        return False
    return is_record(kind) or (slots.is_hashed_by_value(kind) and hasattr(value, "__dict__"))


class Reach:
    """The slots of a function and of its arguments, owners before what they hold."""

    def __init__(self, function: object, args: Args, kwargs: Kwargs) -> None:
        self._class_namespaces: dict[type, Mapping[str, Any]] = {}  # `vars` makes one anew
        # Code that is found late may name more attributes of an object that was found early.
        self.attributes: dict[str, Use] = {}
        self.variables: dict[tuple[int, str], Use] = {}  # by the id of their cell or their globals
        self.words: set[str] = set()  # every name in the code
        self.builtins: set[str] = set()
        while True:
            known = dict(self.attributes), dict(self.variables), len(self.words)
            self._walk(function, args, kwargs)
            if known == (self.attributes, self.variables, len(self.words)):
                break

    def _walk(self, function: object, args: Args, kwargs: Kwargs) -> None:
        self.slots: list[Slot] = []
        self._first: dict[int, Slot] = {}
        self._places: set[tuple[int, object]] = set()
        self._visited: set[int] = set()
        self._array_bytes = 0
        self._queue: deque[Slot] = deque()
        self._add("args", Access.ROOT, None, 0, args)
        self._add("kwargs", Access.ROOT, None, 1, kwargs)
        self._expand_all()  # first, so that a guard fails soon for another signature
        self._visit(function, getattr(function, "__name__", "the function"))
        if not SEEDING.isdisjoint(self.words):  # its draws then depend on the streams' states
            for stream in contents.GLOBAL_STREAMS:
                self._watch_held("a global random stream", stream, contents.generator_state)
        self._expand_all()

    def _expand_all(self) -> None:
        while self._queue:
            self._expand(self._queue.popleft())

    def _add(
        self, path: str, access: Access, owner: object, key: object, value: Any, use: Use = Use.ANY
    ) -> None:
        if (place := (id(owner), key)) in self._places and access is not Access.ITEM:
            return
        self._places.add(place)
        self._refuse_if_outside(path, value)
        slot = Slot(path, access, owner, key, value)
        is_unbounded = type(value) is list or (type(value) is deque and value.maxlen is None)
        if use is Use.APPEND and is_unbounded:
            slot.kind, slot.expected = Kind.LOG, len(value)
        else:
            self._classify(slot, use)
        self.slots.append(slot)
        if isinstance(owner, Slot):
            owner.children.append(slot)
        if len(self.slots) > MOST_SLOTS:
            raise NotReplayable(
                f"can reach more than {MOST_SLOTS} Python values, such as {path}. Pass it only "
                "what it needs, as arguments"
            )

    def _refuse_if_outside(self, path: str, value: object) -> None:
        if name := look_outside(value, self.attributes):
            raise NotReplayable(
                f"may read a file, a clock, the environment or entropy, by {name} of {path}, and a "
                "replay would keep the old value. Read it outside, and pass it as an argument"
            )

    def _classify(self, slot: Slot, use: Use) -> None:
        value, kind = slot.value, type(slot.value)
        if kind is DistributedArray:
            require_unlinked(value, slot.path)
        if kind is ParallelTensor or kind is DistributedArray:
            first = self._first.setdefault(id(value), slot)
            key_of = tensor_key if kind is ParallelTensor else distributed_key
            slot.kind = Kind.TENSOR if first is slot else Kind.ALIAS
            slot.expected = key_of(value) if first is slot else first
        elif value is ABSENT or _is_constant(value):
            slot.kind = Kind.IMMUTABLE
        elif use is Use.MEASURE and (kind is np.ndarray or kind in (list, tuple, dict, deque)):
            self._watch_contents(slot, contents.array_form if kind is np.ndarray else len)
        elif id(value) in self._first:
            slot.kind, slot.expected = Kind.ALIAS, self._first[id(value)]
        elif (snapshot := contents.snapshot_of(value)) and not _is_users(kind):
            self._watch_contents(slot, snapshot)
            if kind is set or (kind is np.ndarray and value.dtype == object):
                for item in value if kind is set else value.flat:
                    self._hold(f"an item of {slot.path}", item)
        else:
            if isinstance(value, list | tuple | deque | dict):
                slot.kind, slot.expected = Kind.CONTAINER, slots.keys_of(value)
            elif _is_record(value):
                slot.kind, slot.expected = Kind.RECORD, slots.keys_of(value)
            is_frozen = slot.kind is Kind.RECORD and slots.is_hashed_by_value(kind)
            if kind is not tuple and not is_frozen:
                self._first[id(value)] = slot
            self._queue.append(slot)

    def _watch_contents(self, slot: Slot, snapshot: Snapshot) -> None:
        if snapshot is contents.array_contents:
            self._array_bytes += getattr(slot.value, "nbytes", 0)
            if self._array_bytes > MOST_ARRAY_BYTES:
                raise NotReplayable(
                    f"uses {slot.path}, and more than {MOST_ARRAY_BYTES >> 20} MiB of host arrays "
                    "are too much to compare at every call. Put it on the device first, with "
                    "device.replicate or device.shard"
                )
        slot.kind, slot.snapshot, slot.expected = Kind.CONTENTS, snapshot, snapshot(slot.value)

    def _expand(self, slot: Slot) -> None:
        value = slot.value
        if slot.kind is Kind.CONTAINER:
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
            for key, item in list(items):
                self._add(f"{slot.path}[{key!r:.40}]", Access.ITEM, slot, key, item)
                if isinstance(value, dict) and not _is_constant(key):
                    self._hold(f"a key of {slot.path}", key)
            if type(value) in (list, tuple, dict, deque):
                return
        if slot.kind is Kind.RECORD:
            self._expand_record(slot)
        else:
            self._visit(value, slot.path)

    def _expand_record(self, slot: Slot) -> None:
        """Add a record's fields. One that no code names may change freely, unless it is tensors."""
        kind = type(slot.value)
        whole = slots.is_hashed_by_value(kind) or kind in USED_WHOLE or self._reflects
        # Its generated comparisons and `__repr__` read every field.
        whole |= "__eq__" in self.words or any("__lt__" in vars(x) for x in kind.__mro__[:-1])
        whole |= "repr" in self.words
        for name in slot.expected:
            item = read_attribute(slot.value, name)
            use = Use.ANY if whole or _is_only_tensors(item) else self.attributes.get(name)
            slot.is_partly_watched |= use is not Use.ANY
            if use is not None:
                self._add(f"{slot.path}.{name}", Access.ATTRIBUTE, slot, name, item, use)
        self._visit_class(kind)

    def _visit(self, value: Any, path: str) -> None:
        """Add the slots of an object whose identity is fixed."""
        if isinstance(value, logging.Logger) and not _LEVELS.isdisjoint(self.words):
            self._watch_held(f"the level of {path}", value, contents.logger_level)
        if id(value) in self._visited or isinstance(value, _OPAQUE) or _is_constant(value):
            return
        self._visited.add(id(value))
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value, constructed=True)
        elif issubclass(type(value), Iterator | queue.SimpleQueue) and not _is_users(type(value)):
            raise NotReplayable(
                f"uses the iterator {path}, and a replay would repeat one item. Take the next item "
                "outside, and pass it as an argument"
            )
        else:
            self._visit_object(value, path)

    def _hold(self, path: str, value: object) -> None:
        """Add a slot for a value that its holder can't exchange for another."""
        if not any(value is ignored for ignored in (None, ABSENT, *contents.GLOBAL_STREAMS)):
            self._add(path, Access.ITEM, (value,), 0, value)

    def _visit_function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        stateless = _source_is_stateless(namespace)
        names = names_in(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            value = read_attribute(cell, "cell_contents")
            use = self._use_of(cell, "", names.variables.get(name, Use.ANY))
            if not stateless or callable(value):
                self._add(name, Access.ATTRIBUTE, cell, "cell_contents", value, use)
        if stateless:
            self._hold(function.__name__, getattr(function, "registry", None))  # singledispatch's
            return
        for name, use in names.attributes.items():
            raise_use(self.attributes, name, use)
        self.words.update(names.variables, names.attributes)
        if not _is_installed(namespace) and keeps_text(code):
            self.words.add("repr")
        self.builtins |= names.globals - namespace.keys()
        if "globals" in self.builtins:
            raise NotReplayable(
                f"calls globals(), in {function.__name__}. Name the variables instead"
            )
        for name, use in names.variables.items():
            if name in names.globals:  # a builtin too, since a later global would hide it
                value, use = namespace.get(name, ABSENT), self._use_of(namespace, name, use)
                self._add(name, Access.ENTRY, namespace, name, value, use)
        package = namespace.get("__package__")
        for name in names.imports:
            for full in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
                self._refuse_if_outside(full, sys.modules.get(full))
                self._visit(sys.modules.get(full), full)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # a reloader exchanges these
            if value := getattr(function, name):
                self._add(f"{function.__name__}.{name}", Access.ATTRIBUTE, function, name, value)
        self._visit_namespace(function, vars(function), function.__name__, self._reflects)

    def _use_of(self, owner: object, name: str, use: Use) -> Use:
        key = (id(owner), name)
        self.variables[key] = max(self.variables.get(key, use), use)
        return self.variables[key]

    def _visit_module(self, module: types.ModuleType) -> None:
        namespace = vars(module)
        if not _source_is_stateless(namespace):
            self._visit_namespace(module, namespace, module.__name__, self._reflects)
            if not _is_installed(namespace):  # a library's only imports
                self._hold(f"{module.__name__}.__getattr__", namespace.get("__getattr__"))
            return
        for name in [each for each in namespace if each in self.attributes]:
            path, value = f"{module.__name__}.{name}", namespace[name]
            if isinstance(value, types.ModuleType):
                self._visit(value, path)
            elif callable(value) and _is_stateless(getattr(value, "__module__", module.__name__)):
                self.slots.append(Slot(path, Access.ENTRY, namespace, name, value))
            elif not name.startswith("__"):  # data, or what a user has put there
                self._add(path, Access.ENTRY, namespace, name, value, self.attributes[name])

    @property
    def _reflects(self) -> bool:
        return not _REFLECTION.isdisjoint(self.words)

    def _visit_namespace(
        self, owner: object, namespace: Mapping[str, Any], path: str, everything: bool = False
    ) -> None:
        if (place := (id(namespace), None)) not in self._places:  # a new name may hide another
            self._places.add(place)
            self._watch_held(f"the attributes of {path}", namespace, tuple)
        named, is_class = self.attributes, isinstance(owner, type)
        for name in [each for each in namespace if everything or each in named]:
            is_pythons = is_class or (isinstance(owner, types.ModuleType) and name not in named)
            if not (str(name).startswith("__") and is_pythons):
                use = named.get(name, Use.ANY)
                self._add(f"{path}.{name}", Access.ENTRY, namespace, name, namespace[name], use)

    def _visit_class(self, kind: type, constructed: bool = False) -> None:
        if _is_users(type(kind)):
            self._visit_class(type(kind))
        named = (vars(base).get(name) for base in kind.__mro__ for name in self.attributes)
        constructed |= any(isinstance(member, classmethod) for member in named)
        uncalled = {name for name, words in _CALLED_BY.items() if self.words.isdisjoint(words)}
        uncalled -= {*CONSTRUCTORS} if constructed else set()
        for base in filter(_is_users, kind.__mro__):
            namespace = self._class_namespaces.setdefault(base, vars(base))
            self._visit_namespace(base, namespace, base.__name__, self._reflects)
            for name, member in namespace.items():
                used = name in self.attributes or (name not in uncalled and _is_method(member))
                file = getattr(getattr(member, "__code__", None), "co_filename", "")
                generated = file == "<string>" and dataclasses.is_dataclass(base)
                # The `__repr__` that attrs writes uses thread-local state, but only shows fields.
                generated |= name == "__repr__" and file.startswith("<attrs")
                if name.startswith("__") and used and not generated:
                    self._add(f"{base.__name__}.{name}", Access.ENTRY, namespace, name, member)
            for field in dataclasses.fields(base) if dataclasses.is_dataclass(base) else ():
                if "__init__" not in uncalled and field.default_factory is not dataclasses.MISSING:
                    self._hold(f"the default of {field.name}", field.default_factory)

    def _visit_object(self, value: Any, path: str) -> None:
        kind = type(value)
        for held in held_by(value):
            self._hold(path, held)
        if kind in (operator.attrgetter, operator.methodcaller):  # as if the code had made it
            self.words.add(kind.__name__)
        if isinstance(value, threading.local | ContextVar):
            raise NotReplayable(f"uses {path}, whose value depends on the caller. Pass that value")
        if isinstance(value, (*WRAPPERS, np.ufunc)):
            return
        if kind.__module__.startswith("parallel_device"):  # only what the user has put there
            self._visit_namespace(value, own := getattr(value, "__dict__", {}), path)
            for name in [each for each in own if self._reflects and not each.startswith("_")]:
                self._add(f"{path}.{name}", Access.ENTRY, own, name, own[name])
            return
        self._visit_class(kind)
        # A library's methods, which are not read, may use any attribute.
        libraries = [b for b in kind.__mro__ if not _is_users(b) and b not in _NAMESPACES]
        everything = self._reflects or any(b.__module__ not in ("abc", "typing") for b in libraries)
        everything |= dataclasses.is_dataclass(kind) and "__eq__" in self.words
        everything |= "repr" in self.words and _shows_every_field(kind)
        if isinstance(namespace := read_attribute(value, "__dict__"), dict):
            self._visit_namespace(value, namespace, path, everything)
        # Both can be assigned. The guard of any contents also checks the class.
        self._watch_held(path, value, lambda x: read_attribute(x, "__dict__") is namespace)
        for base in kind.__mro__:
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                    if everything or name in self.attributes:
                        item = read_attribute(value, name)
                        self._add(f"{path}.{name}", Access.ATTRIBUTE, value, name, item)
        if snapshot := contents.snapshot_of(value):
            self._watch_held(path, value, snapshot)
        elif libraries and hasattr(kind, "__array__"):
            self._watch_held(path, value, contents.array_contents)

    def _watch_held(self, path: str, value: object, snapshot: Snapshot) -> None:
        self.slots.append(slot := Slot(path, Access.ITEM, (value,), 0, value))
        self._watch_contents(slot, snapshot)
