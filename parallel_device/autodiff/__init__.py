"""Gradients: the tape and forward mode are layers, and `rules` is the table that both read."""
