"""`PaperModel`: the published variational auto-encoder, and its repairs."""
