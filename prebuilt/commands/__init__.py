"""The subcommands that start a child process or make a release. prebuilt.cli finds them by name."""
