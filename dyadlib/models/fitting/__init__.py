"""Fitting DYAD layers to the dense layers that they replace, on calibration data."""
