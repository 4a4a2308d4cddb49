"""File systems, fingerprints, atomic writes and format versions."""
