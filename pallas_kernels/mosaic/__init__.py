"""Pallas's Mosaic GPU backend, for every NVIDIA GPU from Ampere on."""
