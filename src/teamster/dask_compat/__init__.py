"""Every override and use of Dask's internals. The rest of Teamster imports only what Dask documents.

`check` lists what these modules rely on. `messages`, `base_scheduler`, `submitters`, `value_store`, `peer_check` and
`needs` serve tasks and pipelines. The others serve plain Dask, and are imported only after its check has passed.
"""
