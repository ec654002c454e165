"""Ordered messages between members, for `send` and `recv` and for news of waits and failures.

A member is a process, or a thread of `run_threads`. Its `Office` has a `Link` to every member,
and its `Lookout` decides whether a wait can still end.
"""
