"""One module per command. Its docstring is the help; it defines `configure` and `run`."""
