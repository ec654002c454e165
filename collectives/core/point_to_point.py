"""`send` and `recv` between the ranks of a team."""

import time
from typing import Any

from collectives import profile
from collectives.arrays import dtypes
from collectives.arrays.devices import (
    CPU,
    Array,
    Device,
    assign,
    current_gpu,
    device_of_array,
    on_gpu,
    to_host,
)
from collectives.core.call import check_out, integer, out_problem, rank_in
from collectives.core.executor import Executor
from collectives.progress.channels import RingChannel
from collectives.progress.messages import ARRAY, GPU_ARRAY, Box, Message
from collectives.progress.watchdog import Wait

NOBODY: Any = ...  # as a dest or source: leave that half of a transfer out


class Messages:
    def __init__(self, team: Executor) -> None:
        self._team, self._group, self._office = team, team.group, team.group.engine
        self._addresses = [team.group.addresses[member] for member in team.members]
        link = self._office.ring_link
        self._link = link if profile.timeline is None and len(team.ranks) == 1 else None
        places = tuple(link.places.get(address, -1) for address in self._addresses) if link else ()
        self._route = (team.group.context, team.ranks.start, places)

    def transfer(self, x: Any, dest: Any, source: Any, tag: Any, out: Any) -> Any:
        """Send and receive for a member's only rank; in one call into C if nothing is queued."""
        link, engine, result = self._link, self._office, None
        if link is not None:
            with engine.lock:
                if self._group.gate.open and not (link.outgoing or link.incoming or engine.boxes):
                    result = link.rings.transfer(self._route, x, dest, source, tag, out)
                    if type(result) is tuple:
                        dest, source, result = self._take_over(link, x, dest, source, tag, *result)
                    elif result is not None:
                        return result
                    elif link.rings.allowance <= 0 and engine.has_room() and link.rings.allowance:
                        return self.transfer(x, dest, source, tag, out)
        rank = self._team.ranks.start
        if source is not NOBODY:  # a bad argument must not leave the send done
            self.check(source, "source", tag)
            if out is not None:
                check_out(out)
        if dest is not NOBODY:
            self.send(rank, x, dest, tag)
        return result if source is NOBODY else self.recv(rank, source, tag, out)

    def _take_over(
        self,
        link: RingChannel,
        x: Any,
        dest: Any,
        source: Any,
        tag: int,
        sent: int,
        received: int,
        result: Any,
    ) -> tuple[Any, Any, Any]:
        """Hand what the fast path began to the link. Returns what is left to do, and the result."""
        rank, context = self._team.ranks.start, self._group.context
        if sent:
            letter = Message(ARRAY, (rank, dest, context, tag), x)
            if sent < len(letter.head()) + x.nbytes:
                self._office.post(self._addresses[dest], letter._replace(array=x.copy()), sent)
            dest = NOBODY
        if received:
            letter = Message(ARRAY, (source, rank, context, tag), result)
            size = len(letter.head())
            if received == size + result.nbytes:
                return dest, NOBODY, result
            place = link.places[self._addresses[source]]
            link.incoming[place] = (letter._replace(array=result.copy()), size, received)
        return dest, source, None

    def check(self, peer: Any, role: str, tag: Any) -> tuple[int, int]:
        if not 0 <= (tag := integer(tag, "tag")) < 1 << 63:
            raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag}.")
        return rank_in(peer, self._team.size, role), tag

    def send(self, rank: int, x: Any, dest: Any, tag: Any) -> None:
        began, engine, group = time.time_ns(), self._office, self._group
        dest, tag = self.check(dest, "dest", tag)
        array, address = dtypes.as_array(x), self._addresses[dest]
        group.require_usable()
        engine.poll()
        if not engine.has_room():
            what = f"send(dest={dest}, tag={tag}), with 256 MiB sent and not yet received,"
            holders = list(engine.pending())
            engine.wait(Wait("room", engine.has_room, group, [rank], what, holders, polled=True))
        kind = GPU_ARRAY if on_gpu(array) else ARRAY
        if kind == GPU_ARRAY and address != engine.address:
            own = to_host(array, pinned=True)
        else:
            with device_of_array(array).scope():
                own = array.copy(order="C")
        engine.post(address, Message(kind, (rank, dest, group.context, tag), own))
        if profile.timeline is not None:
            profile.record("send", "collective", rank, began, bytes=array.nbytes, dest=dest)

    def recv(
        self, rank: int, source: Any, tag: Any, out: Any = None, device: Device | None = None
    ) -> Array:
        began, engine, group = time.time_ns(), self._office, self._group
        source, tag = self.check(source, "source", tag)
        group.require_usable()
        box, address = (source, rank, group.context, tag), self._addresses[source]
        while (letter := self._take(box, out)) is None:
            what = f"recv(source={source}, tag={tag})"
            wait = Wait(
                "recv", lambda: box in engine.boxes, group, [rank], what, [address], [source]
            )
            wait.polled = engine.links[address] is not engine.local
            engine.wait(wait)
        if profile.timeline is not None:
            profile.record("recv", "collective", rank, began, bytes=letter.charge, source=source)
        if out is not None:
            assign(out, letter.array)
            return out
        device = device or (current_gpu() if letter.kind == GPU_ARRAY else CPU)
        return device.put(letter.array)

    def _take(self, box: Box, out: Any) -> Message | None:
        with self._office.lock:
            if box not in self._office.boxes:
                return None
            array = self._office.boxes[box][0][1].array
            if out is not None and (
                problem := out_problem((out.shape, out.dtype.name), array.shape, array.dtype)
            ):
                raise ValueError(f"recv: {problem} The message is still there.")
            return self._office.take(box)
