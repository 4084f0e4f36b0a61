"""Generators of the manual's derived pages. `make docs` runs them."""
