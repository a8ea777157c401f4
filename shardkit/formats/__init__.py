"""The bytes on disk, as docs/format.md describes them."""
