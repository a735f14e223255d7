"""One decision a row, with every confounder recorded."""
