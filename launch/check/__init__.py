"""`parallel-device check`: `observer` logs a run's values, and `verdict` compares the logs."""
