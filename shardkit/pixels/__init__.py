"""Decoding, geometry and normalisation of images."""
