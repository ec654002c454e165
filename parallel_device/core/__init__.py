"""ParallelTensor, and the path that every op takes to the components' arrays."""
