# `make docs` gathers the README, the pages and the examples that they link to in one folder.
site_name: modestack
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - docs/coming-from-elsewhere.md
  - Set a default device:
      - docs/default-device.md
      - docs/accelerators.md
      - docs/native.md
  - Use and write modes:
      - docs/using-modes.md
      - docs/attaching.md
      - docs/ready-made-modes.md
      - docs/writing-modes.md
      - docs/check-mode.md
      - docs/carrying.md
      - docs/other-libraries.md
      - docs/guards.md
  - Shard a model:
      - docs/distributed.md
      - docs/sharded-convolution.md
      - docs/sharded-transformers.md
      - docs/sharded-operators.md
      - docs/sharded-compile.md
      - docs/collectives.md
  - Test:
      - docs/testing.md
      - docs/sim.md
  - Look up:
      - docs/reference.md
      - docs/differences.md
      - docs/benchmarks.md
  - Work on modestack:
      - docs/architecture.md
      - CONTRIBUTING.md
