site_name: stallwatch
strict: true
use_directory_urls: false  # So that the built pages also open from the disk.

theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another site. Pygments does the job at build time.
  navigation_depth: 2
extra_css: [mkdocs/style.css]
hooks: [docs/mkdocs/hooks.py]
exclude_docs: |
  requirements.txt
  *.py
  __pycache__/

markdown_extensions:
  - codehilite: {guess_lang: false, noclasses: true}
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Tutorial: index.md
      - adding-to-a-gateway.md
      - recipes.md
  - Build:
      - runs.md
      - activity.md
      - saving.md
      - stopping.md
      - instrument.md
      - hooks.md
      - commands.md
  - Operate:
      - settings.md
      - monitoring.md
      - store.md
      - cli.md
  - Look up:
      - reference.md
      - limitations.md
      - benchmarks.md
      - architecture.md
