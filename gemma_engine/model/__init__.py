"""The decoder, and its compiled forms."""
