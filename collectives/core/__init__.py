"""One collective, from its checked arguments to its result."""
