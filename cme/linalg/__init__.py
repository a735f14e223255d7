"""The array back end, row blocks, and regularised solves."""
