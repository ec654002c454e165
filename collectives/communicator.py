"""The Communicator. Each method tries the C fast path, and else takes the team's general one."""

import weakref
from collections.abc import Callable
from typing import Any

from collectives import profile, settings
from collectives.arrays.devices import Array
from collectives.core.asynchronous import Background, Pending
from collectives.core.call import bad_call, integer, make_call
from collectives.core.executor import Executor
from collectives.core.point_to_point import NOBODY, Messages
from collectives.progress.group import ProcessGroup
from collectives.progress.watchdog import Wait
from collectives.transports.base import CallLock


class Communicator:
    """A set of ranks that exchange arrays. Get one from `world`, `from_mpi` or `run_threads`.

    Every rank must make the same collectives in the same order; each call checks that they do.
    Results are NumPy's. Inputs are never changed unless given as `out`, and no result aliases one.
    """

    def __init__(self, group: ProcessGroup, on_close: Callable[[], None] | None = None) -> None:
        self._group, self._team = group, Executor(group)
        self._fast = group.gate if profile.timeline is None else CallLock()
        self._transfer = Messages(self._team).transfer
        self._background = Background(self._team)
        self._on_close = on_close
        weakref.finalize(self, group.engine.orphans.append, group).atexit = False

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    @property
    def timeout(self) -> float:
        """Seconds that a call may wait before it raises CollectiveTimeout. It can be set."""
        return self._group.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._group.timeout = settings.seconds(seconds)

    @property
    def transport(self) -> str:
        """'threads', 'shm', 'mpi' or 'shm+mpi'. After a collective on GPU arrays it is 'nccl',
        or one of those with '+staged' if the data had to pass through the host."""
        return self._team.transport

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.size}, over {self.transport}>"

    def _general(self, fast: Any, kind: str, x: Any = None, out: Any = None, **given: Any) -> Any:
        """`fast` is the fast path's verdict: None if it declined, False if it spent a round."""
        call = make_call(kind, self._group.rank, self._group.size, x, out, **given)
        return self._team.execute([call], fast is False)[0]

    def all_reduce(self, x: Any, op: str = "sum", *, out: Array = None) -> Array:
        """The elementwise sum, prod, min, max or mean over ranks. `out` may be `x`."""
        result = self._fast.all_reduce(x, op, out, 0)
        if result is None or result is False:
            return self._general(result, "all_reduce", x, out, op=op)
        return result

    def all_reduce_async(self, x: Any, op: str = "sum", *, out: Array = None) -> Pending:
        """Start an all-reduce that goes on by itself; `.wait()` gives the result. Leave `x` and
        `out` alone until then."""
        call = make_call("all_reduce", self.rank, self.size, x, out, op=op)
        return self._background.submit(call)

    def reduce(self, x: Any, op: str = "sum", root: int = 0) -> Array:
        """As `all_reduce` on the root; None on the other ranks."""
        known = type(root) is int and 0 <= root < self._group.size
        result = self._fast.all_reduce(x, op, None, 1 + root) if known else None
        if result is None or result is False:
            return self._general(result, "reduce", x, op=op, root=root)
        return result if root == self._group.rank else None

    def broadcast(self, x: Any, root: int = 0, *, out: Array = None) -> Array:
        """The root's `x`. On other ranks `x` is ignored, and may be None."""
        result = self._fast.broadcast(x, root, out)
        if result is None or result is False:
            return self._general(result, "broadcast", x, out, root=root)
        return result

    def all_gather(self, x: Any, axis: int = 0, *, out: Array = None) -> Array:
        """All ranks' arrays, concatenated. Lengths may differ along `axis`; 0-d values stack."""
        result = self._fast.all_gather(x, axis, out)
        if result is None or result is False:
            return self._general(result, "all_gather", x, out, axis=axis)
        return result

    def gather(self, x: Any, root: int = 0, axis: int = 0) -> Array:
        """As `all_gather` on the root; None on the other ranks."""
        result = self._fast.gather(x, root, axis)
        if result is None or result is False:
            return self._general(result, "gather", x, root=root, axis=axis)
        return None if result is True else result

    def scatter(self, x: Any, root: int = 0, axis: int = 0) -> Array:
        """This rank's piece of `np.array_split` of the root's `x`. Elsewhere `x` may be None."""
        result = self._fast.scatter(x, root, axis)
        if result is None or result is False:
            return self._general(result, "scatter", x, root=root, axis=axis)
        return result

    def reduce_scatter(self, x: Any, op: str = "sum", axis: int = 0, *, out: Array = None) -> Array:
        """This rank's piece of `np.array_split` of the all-reduce."""
        result = self._fast.reduce_scatter(x, op, axis, out)
        if result is None or result is False:
            return self._general(result, "reduce_scatter", x, out, op=op, axis=axis)
        return result

    def all_to_all(
        self, x: Any, split_axis: int = 0, concat_axis: int = 0, *, out: Array = None
    ) -> Array:
        """Every rank splits `x`, and rank i concatenates all the pieces number i."""
        result = self._fast.all_to_all(x, split_axis, concat_axis, out)
        if result is None or result is False:
            return self._general(
                result, "all_to_all", x, out, axis=split_axis, concat_axis=concat_axis
            )
        return result

    def barrier(self) -> None:
        """Return once every rank has called it."""
        if not (result := self._fast.barrier()):
            self._general(result, "barrier")

    def send(self, x: Any, dest: int, tag: int = 0) -> None:
        """Send a copy of `x`. It waits only while 256 MiB sent earlier are not yet received."""
        self._transfer(x, dest, NOBODY, tag, None)

    def recv(self, source: int, tag: int = 0, *, out: Array = None) -> Array:
        """The oldest array that `source` has sent to this rank with this tag."""
        return self._transfer(None, NOBODY, source, tag, out)

    def sendrecv(self, x: Any, dest: int, source: int, tag: int = 0, *, out: Array = None) -> Array:
        """`send` and then `recv`, in one call."""
        return self._transfer(x, dest, source, tag, out)

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """A communicator of the ranks with the same color, ordered by key and then by rank."""
        group = split_group(self, "split", color, key)
        return Communicator(group, self._on_close) if group else None

    def close(self) -> None:
        """Finish any async calls, and free the communicator. It doesn't wait for other ranks."""
        group = self._group
        if group.gate.open:
            group.engine.wait(Wait("parked", lambda: not group.gate.busy, polled=True))
        group.close()
        self._fast = group.gate
        if self._on_close:
            self._on_close()

    def __reduce__(self) -> Any:
        raise TypeError("A Communicator belongs to its rank, and can't be pickled or copied.")


def split_group(
    comm: Communicator, name: str, color: Any, key: Any, timeout: float | None = None
) -> ProcessGroup | None:
    """The new group of the ranks of `comm` that pass this color. Collective."""
    group = comm._group
    try:
        choice = [None if color is None else integer(color, "color"), integer(key, "key")]
    except TypeError as error:
        comm._team.execute([bad_call(name, error)])
    group.engine.poll()  # frees the groups that were dropped without being closed
    usual, timeout = group.timeout, timeout or group.timeout
    group.timeout = timeout
    try:
        wishes = comm._general(None, "share", [*choice, group.engine.new_context()], name=name)
    finally:
        group.timeout = usual
    if color is None:
        return None
    ranks = sorted((k, rank) for rank, (c, k, _) in enumerate(wishes) if c == choice[0])
    addresses = [group.addresses[rank] for _, rank in ranks]
    return ProcessGroup(group.engine, group.fabric, wishes[ranks[0][1]][2], addresses, timeout)
