"""Whether a build computes the right numbers: samples, agreement, pilots, receipts and their report."""
