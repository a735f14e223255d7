"""Whether the log can support an estimate. Each check returns its findings, in plain words."""
