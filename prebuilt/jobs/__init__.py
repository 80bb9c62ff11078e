"""Child processes, what is asked of them, and the steps of a model's and a command's build."""
