"""Ops on CuPy's arrays, with NumPy's meaning."""
