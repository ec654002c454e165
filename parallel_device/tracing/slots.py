"""A slot: one place in Python's state that a traced function can read."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from enum import Enum, auto
from types import MemberDescriptorType
from typing import Any

from parallel_device.tracing import contents
from parallel_device.tracing.contents import Snapshot


class _Absent:
    """The type of `ABSENT`, the value of a slot that holds nothing."""


ABSENT = _Absent()


class Access(Enum):
    """How a slot's value is read from its owner, with its key."""

    ROOT = auto()  # the key is 0 for the call's arguments, 1 for its keywords
    ITEM = auto()  # of a list, tuple, deque or dict
    ENTRY = auto()  # of a namespace dict, where it may be absent
    ATTRIBUTE = auto()  # through a descriptor that runs none of the user's code


class Kind(Enum):
    """What a slot holds, and so what must stay the same about it."""

    IMMUTABLE = auto()  # the value
    TENSOR = auto()  # its dtype and layout; the tensor itself is an input of the program
    CONTAINER = auto()  # the type, and the length or keys; its items are slots
    RECORD = auto()  # a dataclass, or an object that compares by value: the type; fields are slots
    CONTENTS = auto()  # a snapshot
    OBJECT = auto()  # the identity; some of its attributes are slots
    LOG = auto()  # a list that the code only appends to: the type; `expected` is its length
    ALIAS = auto()  # that it is the same object as an earlier slot's


@dataclass(eq=False)
class Slot:
    """One place that the function can read."""

    path: str  # for messages
    access: Access
    owner: Any  # the slot of a container or record, or else the object itself
    key: Any
    value: Any  # before the call
    kind: Kind = Kind.OBJECT
    snapshot: Snapshot | None = None
    expected: Any = None  # the snapshot; a container's keys; or an alias's earlier slot
    children: list[Slot] = field(default_factory=list)
    is_partly_watched: bool = False  # a record, some of whose fields may change unseen

    @property
    def holder(self) -> Any:
        return self.owner.value if isinstance(self.owner, Slot) else self.owner

    def read(self) -> Any:
        """Return what is there now, in the same holder."""
        if self.access is Access.ROOT:
            return self.value
        if self.access is Access.ENTRY:
            return self.holder.get(self.key, ABSENT)
        if self.access is Access.ITEM:
            return read_item(self.holder, self.key)
        return read_attribute(self.holder, self.key)


def read_attribute(owner: object, name: str) -> object:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the latter from an empty cell
        return ABSENT


def is_hashed_by_value(kind: Any) -> bool:
    """Tell whether equal instances can stand for each other, as those of a frozen dataclass can."""
    if dataclasses.is_dataclass(kind) and not kind.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return False
    return kind.__eq__ is not object.__eq__ and kind.__hash__ is not None


def fields_of(record: Any) -> list[str]:
    """Return the names of its attributes: those in its `__dict__`, and any fields in slots."""
    namespace = read_attribute(record, "__dict__")
    names = list(namespace) if isinstance(namespace, dict) else []
    for name in getattr(type(record), "__dataclass_fields__", ()):
        if isinstance(getattr(type(record), name, None), MemberDescriptorType):
            names += [name] * (read_attribute(record, name) is not ABSENT)
    return names


def keys_of(holder: Any) -> object:
    """Return what must stay the same for a container or a record to have the same slots."""
    if isinstance(holder, dict):
        base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        return contents.exact(list(base.keys(holder)))  # a subclass may iterate over other things
    return len(holder) if isinstance(holder, list | tuple | deque) else fields_of(holder)


def read_item(container: Any, key: object) -> object:
    """Return an item, without calling a dict subclass's own code."""
    return dict.__getitem__(container, key) if isinstance(container, dict) else container[key]


class NotReplayable(Exception):
    """The text completes "the function ...". A change that `may_settle`, such as state that is made
    at the first call, need not happen again."""

    def __init__(self, text: str, may_settle: bool = False) -> None:
        super().__init__(text)
        self.may_settle = may_settle
