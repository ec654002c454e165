"""The names through which a function reaches tensors that aren't its arguments.

A replay reads the very tensors that were recorded. If one of these names has since been given
another tensor, the recording is out of date.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from parallel_device.core.arguments import tensors_in
from parallel_device.core.types import Function

LONGEST = 10_000  # a longer list is data, and too slow to search at every call


def _readers(f: Function, objects: Sequence[object]) -> Iterator[Callable[[], object]]:
    """For the function's own variables and globals, and the attributes of its other arguments."""
    function = inspect.unwrap(f)
    for cell in getattr(function, "__closure__", None) or ():
        yield partial(getattr, cell, "cell_contents")
    for name in getattr(getattr(function, "__code__", None), "co_names", ()):
        yield partial(function.__globals__.get, name)
    for owner in (*objects, getattr(function, "__self__", None)):
        if type(attributes := getattr(owner, "__dict__", None)) is dict:
            yield from (partial(attributes.get, name) for name in attributes)


class Bindings:
    """Each such name, with the tensors that it held when the call was recorded."""

    def __init__(self, f: Function, objects: Sequence[object]) -> None:
        self._known = []
        for read in _readers(f, objects):
            with contextlib.suppress(ValueError, RecursionError):  # unset, or holding itself
                value = read()
                small = not isinstance(value, list | tuple | dict) or len(value) <= LONGEST
                if small and (tensors := tensors_in(value)):
                    self._known.append((read, tensors))

    def keep(self, used: Sequence[object]) -> None:
        """Forget the names whose tensors the recording doesn't read."""
        wanted = set(map(id, used))
        self._known = [entry for entry in self._known if wanted.intersection(map(id, entry[1]))]

    def hold(self) -> bool:
        return all(
            list(map(id, tensors_in(read()))) == list(map(id, tensors))
            for read, tensors in self._known
        )
