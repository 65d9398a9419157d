"""Everything that touches Dask on the driver."""
