"""Jobs that travel over SSH or to a Dask pool."""
