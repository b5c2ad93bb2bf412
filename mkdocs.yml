site_name: blast-agent
theme: readthedocs
strict: true
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Guides:
      - own-loop.md
      - streams.md
      - data.md
      - lifelong.md
      - monitoring.md
      - trust.md
      - blends.md
      - deploying.md
      - housekeeping.md
      - tuning.md
      - compare.md
      - run-folder.md
  - Reference:
      - Commands: commands.md
      - Settings: settings.md
      - Python API: api.md
      - glossary.md
  - Background:
      - method.md
      - benchmarks.md
      - architecture.md
