"""Messages between processes, and waiting without hanging.

A *process* here is an MPI process, or a thread of `run_threads`; its *world rank* numbers it among
all those that it can reach. Each has one `ProgressEngine`, whose channels carry the messages of
`send` and our own control messages, and one `Watchdog`, which decides whether a wait can still end.
A `ProcessGroup` is the processes behind one communicator.
"""
