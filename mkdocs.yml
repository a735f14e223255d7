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
            docstring_style: auto
            docstring_options:
              per_style_options:
                google: &lenient { warn_unknown_params: false, warn_missing_types: false }
                numpy: *lenient
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Which method to use: index.md
  - From a file to a decision: tutorial.md
  - Did it work?:
      - Evaluate a policy: policies.md
      - Treatment effects: effects.md
      - Many outcomes: outcomes.md
      - A/B tests: ab-tests.md
      - Bandits: bandits.md
      - Rollouts: rollouts.md
      - Time to an event: survival.md
      - Doses and slates: doses-and-slates.md
  - For whom?:
      - Personal effects: personal-effects.md
  - What should I do?:
      - Learn a policy: learning.md
  - Over many steps:
      - Whole episodes: episodes.md
      - Confounded sequences: sequences.md
      - Agents: agents.md
      - The published model: published-model.md
  - With a hidden confounder:
      - Instruments and proxies: instruments.md
  - Reference:
      - Command line: command-line.md
      - Reading an answer: reports.md
      - Log files: files.md
      - Inputs and limits: inputs.md
      - Plots: plots.md
      - Large logs: scale.md
      - Coming from obp: obp.md
      - Coming from EconML: econml.md
      - Coming from d3rlpy: d3rlpy.md
      - Method: method.md
      - "Method: bandits and A/B tests": method-experiments.md
      - "Method: rollouts": method-rollouts.md
      - "Method: time to an event": method-survival.md
      - The learned kernel: kernel.md
      - The code: code.md
      - API: api.md
  - Benchmarks:
      - Values, effects and speed: benchmarks.md
      - Personal effects: benchmarks-personal.md
      - Learned rules: benchmarks-learning.md
      - Survival, rollouts, bandits and A/B tests: benchmarks-over-time.md
      - Episodes: benchmarks-episodes.md
      - Sequences and agents: benchmarks-sequences.md
      - Instruments and proxies: benchmarks-instruments.md
