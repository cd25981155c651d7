# conda env create -f environment.yaml, from the root of the checkout
name: flcore
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11.4
  - pytorch>=2.11
  - torchvision>=0.26
  - charset-normalizer
  - cloudpickle
  - filelock>=3.16
  - h5py
  - jinja2
  - joblib
  - matplotlib-base
  - numpy
  - openpyxl
  - pandas
  - pillow
  - psutil
  - pyarrow
  - requests
  - rich
  - safetensors
  - scikit-learn
  - scipy
  - threadpoolctl
  - tokenizers>=0.23
  - tqdm
  - urllib3>=2
  - pip
  - pip:
      - --editable .
