"""Byte ranges, atomic publishing and buffers."""
