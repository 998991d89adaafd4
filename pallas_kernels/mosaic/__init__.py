"""Attention for Pallas's Mosaic GPU backend, on Hopper's tensor cores and copy engine."""
