"""Study designs. Each reads as the steps of its method. Nothing below this layer knows of one."""
