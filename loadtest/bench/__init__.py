"""Benchmarks of the engine alone, without Ray or HTTP. Each module is a command."""
