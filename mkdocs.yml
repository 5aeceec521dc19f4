site_name: Surefoot
site_description: Neural networks with conformal prediction, selective prediction and OOD detection
use_directory_urls: false # Links then also work when site/index.html is opened from disk.

theme:
  name: material
  font: false # System fonts, so that the site loads nothing from a font server.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false

# `mkdocs build --strict` turns these warnings into errors.
validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home:
      - Overview: index.md
      - quickstart-applied.md
      - quickstart-research.md
  - Guides:
      - Data and models:
          - tabular-data.md
          - tabular-model.md
          - images.md
          - data-splits.md
          - estimators.md
          - inference.md
      - Reliability:
          - conformal-prediction.md
          - selective-prediction.md
          - ood-detection.md
          - drift-monitoring.md
          - feature-importance.md
      - Methods:
          - stochastic-activations.md
          - uncertainty-estimation.md
          - cluster-paths.md
          - ensembles.md
      - Experiments:
          - custom-models.md
          - extending.md
          - lightning.md
          - sweeps.md
          - logging.md
          - distributed-training.md
  - Reference:
      - command-line.md
      - configuration.md
      - outputs.md
      - file-formats.md
      - run-directory.md
      - api.md
      - platforms.md
      - glossary.md
      - architecture.md
  - Results:
      - Accuracy: results-accuracy.md
      - Guarantees and monitoring: results-guarantees.md
      - Uncertainty and OOD detection: results-uncertainty.md
      - Paper reproductions: results-papers.md
      - Speed and memory: performance.md
