"""Model specifications and null models."""
