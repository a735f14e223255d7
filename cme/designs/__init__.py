"""Study designs. Each reads as the steps of its method, and nothing below this layer knows of one."""
