"""Other machines: jobs that travel over SSH or to a Dask pool, and shared stores."""
