"""Swapping a model's dense layers for DYAD layers, and saving the result."""
