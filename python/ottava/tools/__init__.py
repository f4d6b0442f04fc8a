"""The `ottava` command, and what its subcommands run."""
