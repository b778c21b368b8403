"""The router, without Ray: its queue, its batches, where they go, and what happens when a replica dies."""
