"""A module for each kind of question. Its findings give a `summary`, a `to_dict` and `sections`.

| Command | Module |
|---|---|
| `cme effect` | `effects` and `survival`, which share `levels`; `panels`; `instruments` |
| `cme evaluate` | `policies` and `episodes` |
| either, with several outcomes | `scorecards`, which are made of `cards` |
| `cme learn` | `rules` and `learned_returns` |
"""
