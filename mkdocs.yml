site_name: fairipm
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: __pycache__/
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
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
  - auditing.md
  - training.md
  - pipelines.md
  - criteria.md
  - inputs.md
  - streams.md
  - saving.md
  - method.md
  - paper.md
  - benchmarks.md
  - fairlearn.md
  - limits.md
  - api.md
  - contributing.md
