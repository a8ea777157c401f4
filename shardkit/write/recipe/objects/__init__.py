"""Boxes, and the fields that have one row for each box, on their way into a dataset."""
