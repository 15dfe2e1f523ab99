site_name: fairipm
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  __pycache__/
  /run.py
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            force_inspection: true
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Tutorials:
      - lending.md
      - insurance.md
      - health.md
      - pay.md
      - filings.md
  - Measuring:
      - auditing.md
      - criteria.md
      - groups.md
  - Training:
      - search.md
      - tables.md
      - boosting.md
      - training.md
      - losses.md
      - improving.md
      - pipelines.md
      - streams.md
  - serving.md
  - Background:
      - fairlearn.md
      - limits.md
      - method.md
      - benchmarks.md
  - Reference:
      - inputs.md
      - glossary.md
      - api.md
      - contributing.md
