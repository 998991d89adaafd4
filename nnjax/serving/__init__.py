"""The HTTP server behind `nnjax serve`. Its routes are public, and its Python names are not."""
