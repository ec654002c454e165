"""Distributed arrays: each op on one is lowered to ops and collectives on tensors."""
