# The hooks run in the hatch environment, so they have the versions that CI has.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: hatch run ruff check --fix
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: hatch run ruff format
        language: system
        types: [python]
        require_serial: true
      - id: recipes
        name: recipes, drivers and guides agree
        entry: hatch run galley recipes check
        language: system
        files: ^(models/.*\.(yaml|md)|ci/suites\.yaml)$
        pass_filenames: false
