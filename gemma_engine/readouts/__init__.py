"""What can be read from a position's scores besides its next token."""
