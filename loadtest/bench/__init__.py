"""Benchmarks, of the engine in this process or of a service. Most modules are commands."""
