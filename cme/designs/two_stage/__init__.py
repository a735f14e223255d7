"""A hidden confounder, removed by an instrument or by proxies."""
