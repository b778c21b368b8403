"""The sizes in which the kernels read memory. kernels.h has their twins, and the order of the bytes."""

PANEL_ROWS = 16  # rows of a matrix that are stored, and multiplied, together
BLOCK_COLUMNS = 32  # columns that share a quantisation scale
PAGE_TOKENS = 16  # in a page of the cache
