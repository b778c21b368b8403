"""Which bytes of a model's files are which tensor. Opening a checkpoint reads only its headers."""
