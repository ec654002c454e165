"""What the transports that run in the C extension have in common."""

import numpy as np

from collectives.extension import native
from collectives.transports.base import Buffers, Transport


class NativeTransport(Transport):
    """Its steps, its fast paths and its call lock are those of a C communicator."""

    def _use(self, comm: "native.Communicator") -> None:
        self.comm = self.fast_paths = self.call_lock = comm

    def share(self, call_hash: int, block: bytes) -> list[bytes] | None:
        return self.comm.share(call_hash, block)

    def exchange(self, sends: Buffers, receives: Buffers) -> None:
        self.comm.exchange(sends, receives)

    def all_reduce(self, x: np.ndarray, out: np.ndarray, op: str, call_hash: int) -> bool:
        agreed = self.comm.transport_all_reduce(x, out, op, call_hash)
        if agreed is NotImplemented:  # there is no C kernel for this dtype and op
            return super().all_reduce(x, out, op, call_hash)
        return agreed
