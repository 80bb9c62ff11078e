# For a fork: copy to .github/workflows/models.yml. It fails a change that leaves a pickle stale or unloadable.
# It uses the copy that `prebuilt init --vendor` put in site_scons/, and needs no GPU.
name: models
on: [push, pull_request]
permissions:
  contents: read
jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
          lfs: true # leave out if only the ONNX files are in LFS and every record has been adopted
          persist-credentials: false # the load check runs the pickles' code
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install numpy
      - run: PYTHONPATH=site_scons python -m prebuilt verify --load
