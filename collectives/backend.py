"""The one internal door: all that the packages above may import, besides the public names.

Nothing here is public, or stays compatible between releases.
"""

# ruff: noqa: F401

from collectives import procfs, profile, settings
from collectives.arrays import blas, dtypes
from collectives.arrays.devices import (
    CPU,
    Array,
    Device,
    GpuArray,
    Shape,
    assign,
    device_of_array,
    entered,
    gpu_count,
    host_array,
    may_overlap,
    on_gpu,
    open_gpu,
    refuse_mask,
    to_host,
)
from collectives.communicator import sleep_until_sent
from collectives.core import kinds
from collectives.core.arguments import axis_in, integer, partition
from collectives.core.call import Settings
from collectives.core.call_plan import CallPlan, PlanKey
from collectives.core.kinds import Collective
from collectives.core.plan import Index, along, split_bounds, with_length
from collectives.core.prepared import hashable
from collectives.errors import distance_from_cause, first_cause, name_ranks
from collectives.multi_rank import MultiRankCommunicator
from collectives.progress.history import History
from collectives.runtime import launchers
from collectives.runtime.shutdown import end_as_controller, note_exit
from collectives.runtime.world import has_peers, local_rank, lone_communicator, reserve_world
from collectives.source import (
    LIBRARIES,
    ON_BEHALF_OF,
    SOURCE_MAP,
    is_ours,
    line_of,
    summarise,
    user_frame,
    user_line,
    warn,
)
from collectives.transports import shm
from collectives.transports.backends import Piece, Transfer
from collectives.workers import WorkerPool
