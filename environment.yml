# Binder builds from this file. In a clone: conda env create -f environment.yml && conda activate dyadlib
name: dyadlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.13.0
  - jupyterlab
  - cxx-compiler
  - pip
  - pip:  # conda-forge has no lm-eval
      - -c constraints.txt
      - -e .[notebooks]
