# The checks of .ci/run: lint before each commit, and the quick tests before each push.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy, the import rule and shellcheck
        entry: launch/lint.sh
        language: script
        pass_filenames: false
        stages: [pre-commit]
      - id: test
        name: the quick tests
        entry: launch/test.sh
        language: script
        pass_filenames: false
        stages: [pre-push]
