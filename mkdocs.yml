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
  - index.md
  - Start:
      - guide.md
      - rolling-out.md
      - adding-to-a-gateway.md
      - migrating.md
      - glossary.md
  - Build a gateway:
      - runs.md
      - streaming.md
      - blocking.md
      - messages.md
      - recipes.md
  - Working or stuck:
      - activity.md
      - stalled-steps.md
      - repetition.md
  - Your SDK:
      - instrument.md
      - integrations.md
      - threads-and-processes.md
      - hooks.md
  - Agents as processes:
      - commands.md
      - protocols.md
      - isolated.md
  - Operate:
      - settings.md
      - monitoring.md
      - store.md
      - cli.md
  - Look up:
      - reference.md
      - model-replies.md
      - store-format.md
      - benchmarks.md
      - limitations.md
      - architecture.md
