"""Datasets and views, their order, fetching and batching."""
