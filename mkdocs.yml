site_name: sasrec-fast
site_dir: build/site
use_directory_urls: false  # so that the built pages open with no server
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
hooks: [scripts/docs_hooks.py]
markdown_extensions: [attr_list, mkdocs-click, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Tutorials:
      - For a shop's engineer: tutorial.md
      - For a researcher: research.md
  - Guides:
      - data.md
      - training.md
      - evaluation.md
      - cli.md
      - python.md
      - features.md
      - serving.md
      - scale.md
      - drop-in.md
      - studies.md
      - baselines.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - model-folder.md
      - CHANGELOG.md
  - Results:
      - presets.md
      - benchmarks.md
      - paper.md
      - speed-claim.md
  - How it works:
      - signals.md
      - architecture.md
      - cpu.md
      - gpu.md
      - development.md
