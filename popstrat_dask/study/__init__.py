"""A whole study from one file: its steps, their results and the report."""
