"""Every override and use of Dask's internals. The rest of Teamster imports only what Dask documents.

`check` lists what these modules rely on. `messages`, `base_scheduler` and `needs` serve tasks and pipelines, and can be
imported with any Dask. The others serve plain Dask, and are imported only after the check has passed.
"""
