"""`send` and `recv` of GPU arrays. test_messages.py has what holds for every array."""

import threading
import time

import numpy as np
import pytest

import collectives
from collectives.arrays.devices import gpu_count, open_gpu
from collectives.core import gpu_messages
from tests.support import assert_same, values

cupy = pytest.importorskip("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(gpu_count() < 2, reason="needs two GPUs")]
stand_in = pytest.mark.skipif(not hasattr(cupy, "IS_STAND_IN"), reason="needs the stand-in")


def on_two_gpus(sender, receiver, **options):
    def work(comm):
        with open_gpu(comm.rank).scope():
            return (receiver if comm.rank else sender)(comm)

    return collectives.run_threads(2, work, **options)


@stand_in
def test_tags_are_received_out_of_order_and_nothing_is_queued_before_its_recv():
    from cupy.cuda import nccl

    def sender(comm):
        for tag in range(3):
            comm.send(x := cupy.array(values(tag, (tag + 1, 2))).T, 1, tag)
            x.fill(0)
        assert "send" not in nccl.calls
        comm.barrier()
        comm.barrier()

    def receiver(comm):
        comm.barrier()
        for tag in (2, 0, 1):
            assert (x := comm.recv(0, tag)).device.id == 1
            assert_same(x, values(tag, (tag + 1, 2)).T)
        comm.barrier()

    nccl.calls.clear()
    on_two_gpus(sender, receiver)
    assert (nccl.calls.count("send"), nccl.calls.count("recv"), nccl.calls.count("init")) == (
        3,
        3,
        2,
    )


def test_a_send_goes_on_while_its_rank_computes_and_after_it_has_left():
    received = threading.Event()

    def sender(comm):
        for number in range(3):
            comm.send(cupy.full(2, number), 1)
        assert received.wait(20)

    def receiver(comm):
        first = comm.recv(0)
        received.set()
        time.sleep(0.2)
        return first.get()[0], comm.recv(0).get()[0], comm.recv(0, out=np.empty(2, int))[0]

    assert on_two_gpus(sender, receiver)[1] == (0, 1, 2)


def test_a_missing_receiver_is_an_error_with_a_line(monkeypatch):
    monkeypatch.setattr(gpu_messages, "PENDING_LIMIT", 100)

    def sender(comm):
        for _ in range(9):
            comm.send(cupy.ones(8), 1)

    with pytest.raises(collectives.DeadlockError, match=r"send\(dest=1.*test_gpu_messages.py"):
        on_two_gpus(sender, lambda comm: comm.recv(0, tag=1))
    with pytest.warns(RuntimeWarning, match="never received"):
        on_two_gpus(lambda comm: comm.send(cupy.ones(8), 1), lambda comm: None)


@stand_in
def test_a_sender_whose_gpu_is_stuck_meets_the_receivers_deadline():
    def sender(comm):
        with cupy.cuda.Stream() as stream:
            stream.stuck = True
            comm.send(cupy.ones(8), 1)
            comm.recv(1)

    with pytest.raises(collectives.CollectiveTimeout), pytest.warns(RuntimeWarning):
        on_two_gpus(sender, lambda comm: comm.recv(0), timeout=0.6)


@stand_in
def test_the_receiver_hears_of_the_senders_nccl_error(monkeypatch):
    from cupy.cuda import nccl

    def refuse(*_):
        raise nccl.NcclError(2)

    def receiver(comm):
        with pytest.raises(collectives.PeerError, match="NCCL has failed"):
            comm.recv(0)

    def sender(comm):
        comm.send(cupy.ones(8), 1)
        with pytest.raises(collectives.PeerError, match="NCCL has failed"):
            comm.recv(1)

    monkeypatch.setattr(nccl.NcclCommunicator, "send", refuse)
    on_two_gpus(sender, receiver)
