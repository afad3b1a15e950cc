"""One module per `dyadlib` command: its `HELP`, `add_arguments` and `run`."""
