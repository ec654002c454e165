"""Deadlock detection on made-up statuses."""

from collectives.progress import control
from collectives.progress.control import BlockedThread, Cause, Departure, Status, Traffic
from collectives.progress.deadlock import find_deadlock
from collectives.progress.waits import WaitKind

CONTEXT = 5


def blocked(kind, *peers, call=0):
    return BlockedThread(kind, kind.value, {peer: [peer] for peer in peers}, [], CONTEXT, call)


def status(*threads, entered=0, traffic=None):
    return Status({CONTEXT: entered}, traffic or {}, list(threads))


def recv(source):
    return blocked(WaitKind.RECV, source)


def test_a_cycle_is_found_and_so_is_whoever_waits_for_it():
    statuses = {0: status(recv(1)), 1: status(recv(0)), 2: status(recv(0)), 3: status(recv(4))}
    assert find_deadlock(2, statuses) == ["recv for rank 1", "recv for rank 0", "recv for rank 0"]
    assert not find_deadlock(3, statuses)


def test_a_message_on_its_way_is_no_deadlock():
    sender = status(recv(0), traffic={0: Traffic(sent=1)})
    assert not find_deadlock(0, {0: status(recv(1)), 1: sender})
    assert find_deadlock(0, {0: status(recv(1), traffic={1: Traffic(arrived=1)}), 1: sender})


def test_a_collective_is_blocked_only_by_those_who_have_not_entered_it():
    waiting = status(blocked(WaitKind.COLLECTIVE, 0, 1, 2, call=3), entered=3)
    statuses = {0: waiting, 1: waiting, 2: status(recv(0), entered=2)}
    assert find_deadlock(0, statuses)[0] == "collective for rank 2"
    assert not find_deadlock(0, {**statuses, 2: status(recv(0), entered=3)})


def test_one_thread_that_can_go_on_frees_its_process():
    assert not find_deadlock(0, {0: status(recv(1)), 1: status(recv(0), recv(2)), 2: status()})


def test_a_full_send_buffer_needs_all_its_receivers_stuck():
    statuses = {0: status(blocked(WaitKind.SEND_BUFFER, 1, 2)), 1: status(recv(0))}
    assert not find_deadlock(0, {**statuses, 2: status()})
    assert find_deadlock(0, {**statuses, 2: status(recv(1))})


def test_control_messages_arrive_as_they_were_sent():
    for message in (
        status(recv(1), entered=2, traffic={1: Traffic(1, 2, 3, 4, 5)}),
        Departure(None, "has exited", {CONTEXT: 9}, Cause("why", timed_out_in=3), priority=[0, 1]),
    ):
        assert control.decode(control.encode(message)) == message
