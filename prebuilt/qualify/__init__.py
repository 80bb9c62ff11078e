"""Sample sets, the figures that compare outputs, and their report. Needs numpy."""
