"""The `prebuilt` command, and the subcommands that need no child process. Each has `add_arguments` and `run`."""
