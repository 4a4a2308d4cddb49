"""One module for each feature. Importing it registers its rows."""
