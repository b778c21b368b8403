"""Tensors packed into the arrays that the kernels read, and the cache of those on disk."""
