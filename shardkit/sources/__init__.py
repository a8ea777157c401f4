"""Listing and loading samples from users' files."""
