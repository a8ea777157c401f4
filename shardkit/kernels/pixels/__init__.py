"""The kernels that make and change images."""
