"""Swapping a model's dense layers for DYAD layers, and saving the result.

Importing this package lets transformers' Auto classes and PEFT's LoRA work with converted models.
It imports neither library.
"""

from dyadlib.models.deferred import import_after

import_after("transformers.models.auto.configuration_auto", "dyadlib.models.configs")
import_after("peft", "dyadlib.models.lora")
