"""The feature matrix and the ridge solves. Nothing above knows how rows are read, or where.

- The matrix: `design` answers questions about it, `blocks` cuts its rows into blocks, `products`
  multiplies one block, and `backend` holds the arrays on a CPU or a GPU.
- Regressions from its sums: `cholesky` and `ridge` solve one, `crossfit` one for each fold,
  `pooled` one for all actions, and `marginal` one whose penalties are learned.
- Kernel ridge regression: `nystrom` makes a kernel's features, and `solvers` fits the embedding.
- Dask: `partitions` reads a table, `sharded` keeps a column on the workers, `program` runs that
  column's arithmetic there, and `allocator` lets a worker reuse its memory.
"""
