"""The `parallel-device` command."""
