"""Select an adjustment for a cohort by evaluating candidates on simulated confounded traits."""
