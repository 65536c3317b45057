site_name: metaschedule-gym
site_dir: build/site
strict: true
use_directory_urls: false # so that the pages open from disk, with no server
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # it would be loaded from another host
  navigation_depth: 2
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: "#" }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/site-source] # where the hooks assemble the package
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - tutorial.md
  - Reinforcement learning: [environment.md, observations.md, open-space.md, training.md, comparing.md, tables.md, language-models.md]
  - Search: [tuning.md, spaces.md, relaxed.md, measuring.md, cost-model.md]
  - The compiler: [workloads.md, schedules.md, cuda.md]
  - Whole models: [models.md, tasks.md, clusters.md, report.md, deploying.md]
  - The project: [benchmarks.md, reliability.md, architecture.md, changelog.md]
  - API reference:
      - api/environments.md
      - api/tables.md
      - api/agents.md
      - api/tuning.md
      - api/rules.md
      - api/workloads.md
      - api/schedules.md
      - api/deploying.md
