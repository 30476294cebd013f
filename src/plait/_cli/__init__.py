"""The `plait` command: one module for each subcommand. Each imports its heavy parts only when it runs."""
