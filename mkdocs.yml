site_name: cme-drl
theme:
  name: readthedocs
  highlightjs: false
extra_css: [manual.css]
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
      - Treatment effects: effects.md
      - A/B tests: ab-tests.md
      - Rollouts: rollouts.md
      - Time to an event: survival.md
      - Many outcomes: outcomes.md
  - What should I do?:
      - Evaluate a policy: policies.md
      - Doses and slates: doses-and-slates.md
      - Bandits: bandits.md
      - Personal effects: personal-effects.md
      - Learn a policy: learning.md
      - Whole episodes: episodes.md
  - With a hidden confounder:
      - Instruments and proxies: instruments.md
      - Confounded sequences: sequences.md
      - Agents: agents.md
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
      - API: api.md
  - Methods:
      - Policies and effects: method.md
      - The learned kernel: kernel.md
      - Personal effects: method-personal.md
      - Learned rules: method-learning.md
      - Instruments and proxies: method-instruments.md
      - Bandits and A/B tests: method-experiments.md
      - Rollouts: method-rollouts.md
      - Time to an event: method-survival.md
      - Episodes: method-episodes.md
      - Sequences and agents: method-sequences.md
      - The published sequence model: published-model.md
      - The code: code.md
  - Benchmarks:
      - Values, effects and speed: benchmarks.md
      - Personal effects: benchmarks-personal.md
      - Learned rules: benchmarks-learning.md
      - Survival, rollouts, bandits and A/B tests: benchmarks-over-time.md
      - Episodes: benchmarks-episodes.md
      - Sequences and agents: benchmarks-sequences.md
      - Instruments and proxies: benchmarks-instruments.md
