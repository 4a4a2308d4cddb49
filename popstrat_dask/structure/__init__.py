"""MAF classes, pruning, similarity, PCs, Tracy-Widom and clusters."""
