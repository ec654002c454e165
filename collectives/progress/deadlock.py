"""Finds a deadlock in the members' statuses.

An edge from A to B says that A's wait can't end before B's does: by B's own counts, B had not yet
done what A lacks. Start with every member whose threads all wait, and remove those with a wait
that the rest don't block. Each of those left needs another of them to go on first, so none ever
will. That holds however old the statuses are, so a slow rank is never taken for a deadlock.
"""

from typing import Any

from collectives.errors import name_ranks
from collectives.progress.channels import Tally

Status = dict[str, Any]


def _blockers(address: int, wait: dict[str, Any], stuck: dict[int, Status]) -> list[int]:
    if wait["kind"] == "meeting":
        return [address]

    def blocks(other: int) -> bool:
        mine = Tally(*stuck[address]["tallies"][other])
        theirs = Tally(*stuck[other]["tallies"][address])
        if wait["kind"] == "recv":
            return theirs.sent <= mine.arrived
        if wait["kind"] == "room":
            return theirs.taken <= mine.acknowledged
        return stuck[other]["entered"].get(wait["context"], 0) < wait["number"]

    found = [other for other in wait["on"] if other in stuck and blocks(other)]
    return [] if wait["kind"] == "room" and len(found) < len(wait["on"]) else found


def find_deadlock(own: int, statuses: dict[int, Status]) -> list[str]:
    """Who waits for whom in the deadlock that `own` is part of; nothing if there is none."""
    stuck = {address: status for address, status in statuses.items() if status["waits"]}
    while own in stuck:
        free = [
            address
            for address, status in stuck.items()
            if not all(_blockers(address, wait, stuck) for wait in status["waits"])
        ]
        if not free:
            break
        for address in free:
            del stuck[address]
    else:
        return []
    lines = []
    for address in sorted(stuck):
        for wait in stuck[address]["waits"]:
            blockers = _blockers(address, wait, stuck)
            ranks = wait["awaited"] or [r for other in blockers for r in wait["ranks"][str(other)]]
            lines.append(f"{wait['text']} for {name_ranks(ranks)}")
    return lines
