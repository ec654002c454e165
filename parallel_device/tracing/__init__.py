"""`par.function`: `tracer` records a call, `program` compiles and replays it, `function` chooses."""
