# For a fork: copy this to .github/workflows/models.yml, after `prebuilt init --write`.
# It fails a change that leaves a device's pickle stale, missing or unloadable. It needs no GPU and builds nothing.
name: models
on: [push, pull_request]
permissions:
  contents: read
env:
  PYTHONPATH: site_scons # the vendored copy
jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # in a pull request, HEAD^ is its base
          submodules: true
          lfs: true # leave out if only the ONNX files are in LFS and every record has been adopted
          persist-credentials: false # the SConscript and the pickles are the change's own code
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install numpy scons tinymesa==25.2.7.2 # the last only for cross-compiled pickles
      - name: Say what changed
        continue-on-error: true # it only informs; a first commit has no HEAD^
        run: python -m prebuilt diff HEAD^ HEAD --markdown >> "$GITHUB_STEP_SUMMARY"
      - name: Check that each rule has a fresh build
        run: scons -Q -f site_scons/SConstruct.models prebuilt-verify
      - name: Load each pickle
        run: python -m prebuilt verify --load
