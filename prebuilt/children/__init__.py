"""Child processes: their environment, their log, and the job that they work for."""
