- id: prebuilt-verify
  name: model pickles are fresh
  description: Fails if a committed pickle is stale, damaged or missing.
  entry: prebuilt verify
  language: python
  pass_filenames: false
  always_run: true
