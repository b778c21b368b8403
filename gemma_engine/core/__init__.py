"""The engine and its step: schedule, run, read, update. `card` and `generation` need no JAX."""
