"""`kubetrain sweep`: many trials of one job, each with settings of its own."""
