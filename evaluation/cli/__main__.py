"""`python -m evaluation.cli` is the `cme` command."""

from evaluation.cli import main

raise SystemExit(main())
