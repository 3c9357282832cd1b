site_name: bayesjax
theme: readthedocs
nav:
  - Start: index.md
  - Guide:
      - Exact updates and decisions: exact.md
      - Distributions: distributions.md
      - Writing models: models.md
      - Routes and their checks: inference.md
      - Fits and latent values: latent.md
      - Regression and prediction: regression.md
      - Mixed models: mixed.md
      - Smoothing: smoothing.md
      - Simulation studies: studies.md
      - Pictures: pictures.md
      - jit, vmap, grad and clusters: scaling.md
  - Background:
      - Coming from another tool: coming-from.md
      - Methods: methods.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
  - API reference: api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}
            filters: ["!^_"]
            show_root_heading: true
            show_source: false
            heading_level: 3
