"""Import, the store, selections and blocks."""
