"""The experiments that the notebooks call, one module each. Internal."""
