"""From what a client says has been said, to the prompt that the model reads."""
