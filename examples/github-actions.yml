# For a fork: copy this to .github/workflows/models.yml, after `prebuilt init --write`.
# It fails a change that leaves a device's pickle stale, missing or unloadable. For a pull request it also rebuilds
# the pickles that have no new kernel, and offers them as an artefact. It needs no GPU.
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
  rebuild:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest # it has clang, for the emulator
    defaults:
      run:
        shell: bash # with pipefail
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
          lfs: true
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install numpy scons onnxruntime tinymesa==25.2.7.2 # and whatever the compile scripts import
      - name: Rebuild the committed pickles on the emulator # it fails, last, if one needs a device
        run: git ls-files -z '*prebuilt_check.json' | xargs -0r dirname -z | xargs -0r scons -Q -f site_scons/SConstruct.models --prebuilt-on=emulator
      - name: Say what was rebuilt
        if: ${{ !cancelled() }}
        run: python -m prebuilt diff HEAD --markdown >> "$GITHUB_STEP_SUMMARY"
      - name: Gather the new files
        if: ${{ !cancelled() }}
        run: |
          mkdir "$RUNNER_TEMP/rebuilt"
          git ls-files -z '*prebuilt_check.json' | xargs -0r dirname -z | xargs -0r git add --
          git diff --cached --name-only --diff-filter=d -z | xargs -0r cp --parents -t "$RUNNER_TEMP/rebuilt"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: rebuilt-models # unzip it at the root, and commit
          path: ${{ runner.temp }}/rebuilt
          include-hidden-files: true
          if-no-files-found: ignore
