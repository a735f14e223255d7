site_name: cme-drl
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            merge_init_into_class: true
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
nav:
  - Which method to use: index.md
  - Guides:
      - Evaluate a policy: policies.md
      - Treatment effects: effects.md
      - Personal effects: personal-effects.md
      - Doses and slates: doses-and-slates.md
      - Learn a policy: learning.md
      - Instruments and proxies: instruments.md
      - Whole episodes: episodes.md
      - Confounded sequences: sequences.md
      - Agents: agents.md
      - The published model: published-model.md
      - Large logs: scale.md
      - Coming from obp: obp.md
      - Coming from EconML: econml.md
      - Coming from d3rlpy: d3rlpy.md
  - Reference:
      - Command line: command-line.md
      - Log files: files.md
      - Inputs and limits: inputs.md
      - Method: method.md
      - The code: code.md
      - Benchmarks: benchmarks.md
      - Benchmarks of learned rules: benchmarks-learning.md
      - Benchmarks of instruments: benchmarks-instruments.md
      - Benchmarks of episodes: benchmarks-episodes.md
      - Benchmarks of sequences: benchmarks-sequences.md
      - Benchmarks of personal effects: benchmarks-personal.md
      - API: api.md
