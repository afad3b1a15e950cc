"""Run by each kernel of `make lab`, so that opening a notebook does not mark it as changed.

JupyterLab writes what a kernel says of its language into the notebook. The tracked notebooks hold
all of that but Python's version, which differs between readers.
"""

import sys

if "ipykernel" in sys.modules:  # and not the Python of a terminal
    sys.modules["ipykernel.ipkernel"].IPythonKernel.language_info.pop("version", None)
del sys
