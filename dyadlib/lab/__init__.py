"""What the studies share: presets, data, stored results, figure style and the runner. Internal."""
