"""Members that are threads of one process, and read each other's arrays directly."""

from typing import TYPE_CHECKING, Any

import numpy as np

from collectives.arrays import dtypes
from collectives.progress.channels import Notifier
from collectives.transports.base import WHOLE_BYTES, Pieces, Transport

if TYPE_CHECKING:
    from collectives.progress.group import ProcessGroup


class Table:
    """What the members share: how many rounds each has posted, and their last two postings."""

    def __init__(self, bells: list[Notifier]) -> None:
        self.bells = bells
        self.rounds = [0] * len(bells)
        self.postings: list[list[Any]] = [[None] * len(bells), [None] * len(bells)]


class ThreadsTransport(Transport):
    name = "threads"

    def __init__(self, group: "ProcessGroup", table: Table) -> None:
        super().__init__(group.rank, group.size)
        self._group, self._table = group, table

    def _meet(self, posting: Any = None) -> list[Any]:
        table = self._table
        number = table.rounds[self.rank] + 1
        table.postings[number % 2][self.rank] = posting
        table.rounds[self.rank] = number
        if min(table.rounds) >= number:
            for peer in self.peers:
                table.bells[peer].ring()
        else:
            self._group.wait(lambda: min(table.rounds) >= number)
        # Everyone has read the previous posting, which may hold the user's arrays.
        table.postings[(number - 1) % 2][self.rank] = None
        return table.postings[number % 2]

    def missing(self) -> list[int]:
        rounds = self._table.rounds
        return [peer for peer in self.peers if rounds[peer] < rounds[self.rank]]

    def agree(self, key: int) -> bool:
        return all(theirs == key for theirs, *_ in self._meet((key,)))

    def exchange(self, sends: Pieces, receives: Pieces) -> None:
        postings = self._meet(sends)
        for peer, target in receives.items():
            if target.size:
                target[:] = postings[peer][self.rank]
        self._meet()

    def all_reduce(self, x: np.ndarray, out: np.ndarray, op: str, key: int) -> bool:
        small = x.nbytes <= WHOLE_BYTES  # then a copy is cheaper than a second meeting
        postings = self._meet((key, x.copy(), None) if small else (key, x, out))
        if any(theirs != key for theirs, *_ in postings):
            return False
        if small:
            dtypes.fold([theirs for _, theirs, _ in postings], op, out)
            return True
        start, stop = (x.size * rank // self.size for rank in (self.rank, self.rank + 1))
        scratch = self._scratch(256 << 10).view(x.dtype)
        for begin in range(start, stop, scratch.size):
            part = slice(begin, min(begin + scratch.size, stop))
            pieces = [theirs[part] for _, theirs, _ in postings]
            total = dtypes.fold(pieces, op, scratch[: pieces[0].size])
            for _, _, result in postings:
                result[part] = total
        self._meet()
        return True


class ThreadBootstrap:
    """Connects groups whose members are threads with these bells."""

    def __init__(self, bells: list[Notifier]) -> None:
        self._bells = bells
        self._tables: dict[int, Table] = {}  # of the groups being made

    def connect(self, group: "ProcessGroup") -> None:
        table = Table([self._bells[address] for address in group.addresses])
        group.transport = ThreadsTransport(group, self._tables.setdefault(group.context, table))
        group.transport.agree(0)
        self._tables.pop(group.context, None)
