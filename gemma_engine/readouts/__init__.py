"""What can be read from a prompt besides its next token."""
