"""How a job starts and ends: launchers, bootstrap, `world`, `run_threads` and shutdown."""
