"""A package, so that its servers stop when its tests are over."""
