"""Getting started at a site: writing its settings, and checking them."""
