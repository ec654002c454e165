from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")

class Loop:
    def __init__(
        self,
        shape: tuple[int, ...],
        tile: tuple[int, int],
        slots: Sequence[tuple[object, ...]],
        stages: Sequence[tuple[object, ...]],
    ) -> None: ...
    def run(
        self, errors: int, explain: Callable[[list[np.ndarray]], T], /, *arrays: object
    ) -> list[T] | None: ...

def report(name: str, errors: int, /) -> None: ...
def pool_enter() -> object: ...
def pool_leave(previous: object, /) -> object: ...
def pool_empty() -> None: ...
