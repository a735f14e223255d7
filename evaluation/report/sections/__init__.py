"""What follows the summary on a page, for each module of `answers`.

These are imported only when a page is asked for, since matplotlib is slow to load.
"""
