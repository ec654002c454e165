"""`parallel-device bench`, with the flags and conventions of nccl-tests."""
