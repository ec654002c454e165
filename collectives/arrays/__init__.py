"""CPU and GPU devices, and the rules for dtypes."""
