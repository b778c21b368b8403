"""From the bytes of a file to text, pictures or clips. The API and batch jobs share it.

Each of `decoders` runs in a process of its own, which `sandbox` starts.
"""
