# An association study of rare variants. Edit the settings, then:
#   popstrat run study.yaml --out results
# Paths start in this file's folder. As it stands, it runs on a synthetic cohort.
title: Association study
description: Genes and single variants are tested, adjusting for the covariates and the PCs.

settings:
  genotypes: $synthetic.cohort  # VCF, BCF or PLINK files, a pattern such as chr*.vcf.gz, or a store
  samples: $synthetic.samples   # a table of sample IDs, the trait and the covariates
  genes: $synthetic.genes       # BED, GTF, regenie's set list or SAIGE's group file
  trait: status
  covariates: [age, sex]        # leave empty for none
  n_pcs: 10
  kinship:                      # for a cohort with relatives, write $relatedness here
  tests: [ssu, burden, skat]
  resamples: 100000             # the most for one test; empty is more exact, and slower

seed: 0

steps:
  synthetic:
    on_demand: true
    synthetic_cohort: {kind: continents}
  cohort:
    import_genotypes: {files: $genotypes}

  pcs:
    caption: Principal components of pruned common variants.
    pca: {cohort: $cohort, n_pcs: $n_pcs}
  relatedness:
    on_demand: true
    sparse_kinship: {cohort: $cohort}

  gene_tests:
    caption: Tests of each gene's low-frequency and rare variants.
    region_tests:
      <<: &model
        cohort: $cohort
        pheno: $samples
        trait: $trait
        covariates: $covariates
        pcs: $pcs
        kinship: $kinship
      regions: $genes
      tests: $tests
      bootstrap: $resamples
  gene_plots:
    caption: The gene tests along the genome, and against their null quantiles.
    plot: {result: $gene_tests}

  relatives:
    caption: >-
      Pairs related to the third degree or closer. If there are many, set kinship. On a genome
      as short as the synthetic cohort's, they also arise by chance.
    related_pairs: {cohort: $cohort}

  # Written as it goes, in GWAS-SSF, to steps/variant_tests.tsv.
  variant_tests:
    write_gwas: {<<: *model, maf_class: "common,low"}
