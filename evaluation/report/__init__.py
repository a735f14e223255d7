"""The answers of the `cme` command: as text for a terminal, as JSON, and as an HTML page.

| To find | Look in |
|---|---|
| the opening sentences, the tables and the JSON of one kind of question | `answers/` |
| the charts and the rest of its page | `sections/`, in the file of the same name |
| the key figures, the verdicts, and what was checked and assumed | `text/` |
| a table that several answers have | `parts/` |
| what may not be shown, since few rows have it | `privacy/` |

`logs` holds the log that an answer is about, `blocks` the pieces that it is made of, and `page`
puts those into HTML. `targeting` has public plots of personal effects.
"""
