"""Time and memory: DYAD beside the fastest dense layer, and beside its rivals."""
