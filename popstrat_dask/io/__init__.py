"""Users' tables and region files in; PLINK, GCTA and GWAS-SSF out."""
