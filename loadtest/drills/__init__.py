"""Faults and overload, each against a service that it starts on loopback, and stops."""
