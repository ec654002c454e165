"""Ways to move data between the processes of a group.

A `Transport` moves host bytes between processes: `threads`, `shm`, `mpi` or `hierarchical`. A
`Backend` moves and reduces arrays between ranks: `host` does so over a transport, `nccl` on GPUs.
"""
