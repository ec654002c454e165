"""Ways to move bytes between the members of a group. See `base.Transport`."""
