"""Per-device programming: collectives on tensors, shard and pack, run, random numbers."""
