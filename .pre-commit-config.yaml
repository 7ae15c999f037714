# pip install -e ".[lint]" && pre-commit install
# The hooks run the tools of the active environment, as .ci/run does.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi, markdown]
      - id: import-direction
        name: import direction
        entry: lint-imports --no-cache
        language: system
        files: ^(megatron_moe_ext/|\.importlinter$)
        pass_filenames: false
      - id: no-distributed
        name: no torch.distributed in the pure packages
        entry: >-
          ruff check --select TID251 --config
          'lint.flake8-tidy-imports.banned-api."torch.distributed".msg = "Communicate in mcore/."'
        language: system
        files: ^megatron_moe_ext/(layout\.py$|(rollouts|models|diagnosis|replica_plan|placement|stats)/)
        types: [python]
