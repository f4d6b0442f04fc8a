"""What `ottava bench` runs: a harness, and one file per suite under suites/."""
