"""What this machine offers: its cores, its memory, the limits of its container, and a place for files."""
