"""What every result carries."""
