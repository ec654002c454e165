"""Checkpoints, sharded reads and prefetch. docs/storage.md describes the checkpoint format."""
