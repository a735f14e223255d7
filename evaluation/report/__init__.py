"""The answers of the `cme` command: as text for a terminal, as JSON, and as an HTML page.

Each kind of question has a module, such as `effects` or `panels`, whose findings give a `summary`,
a `to_dict` and the page's `sections`. The charts are made in modules that end in `sections`. Those
are imported only when a page is asked for, since matplotlib is slow to load.
"""
