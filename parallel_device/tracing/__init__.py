"""`par.function`: a call is recorded, compiled to straight-line code, and replayed."""
