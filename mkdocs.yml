site_name: megatron-moe-ext
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
nav:
  - Guide:
      - index.md
      - guide/verl.md
      - guide/slime.md
      - guide/swift.md
      - guide/nemo_rl.md
      - guide/megatron_lm.md
      - guide/verify.md
      - guide/loop.md
      - guide/rollouts.md
      - guide/sampling.md
      - guide/stops.md
      - guide/balancing.md
      - guide/statistics.md
      - guide/placement.md
      - guide/launcher.md
  - Reference:
      - reference/settings.md
      - reference/metrics.md
      - reference/engines.md
      - reference/formats.md
      - reference/support.md
      - reference/api.md
  - Background:
      - background/architecture.md
      - background/checks.md
      - background/benchmarks.md
      - background/comparison.md
