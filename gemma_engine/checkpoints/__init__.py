"""From a model's name to its packed weights."""
