"""Writing samples that arrive one by one: `Writer`, and any iterable as the source of `convert`."""
