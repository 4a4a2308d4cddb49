"""The suffixes of the files that share an output prefix. The command line imports this eagerly."""

PCA_SUFFIXES = (".eigenvec", ".eigenval", ".pca.json", ".loadings.tsv", ".tracy_widom.tsv")
GCTA_SUFFIXES = (".grm.bin", ".grm.N.bin", ".grm.id", ".grm.sp", ".grm.json", ".grm")
PRUNE_SUFFIXES = (".prune.in", ".prune.out")
