# Tables 1 to 3 and Figures 1 to 4 of "Adjusting for population stratification and relatedness with
# sequencing data", from any cohort of relatives with a quantitative and a binary trait.
#   popstrat run relatedness-paper --set genotypes=FILES --set samples=TABLE --out paper
# Paths start in this file's folder. As it stands, it runs on a synthetic cohort.
title: PCs or a mixed model for relatives
description: >
  Pruned common variants, taken as null, are tested with PCs of the covariance matrix (PCA.V), with
  PCs of the IBS matrix (PCA.IBS) and with a mixed model (EMMAX), from common or from rare variants.

settings:
  genotypes: $synthetic.cohort  # VCF, BCF or PLINK files, a pattern such as chr*.vcf.gz, or a store
  samples: $synthetic.samples   # a table of sample IDs, traits and covariates
  quantitative: sbp             # its two columns of traits
  binary: status
  covariates: [age, sex]        # leave empty for none
  n_pcs: 25
  n_variants: 10837             # at most, in each similarity matrix
  n_null: 6228                  # at most, tested
  r2: 0.05                      # the highest that pruning leaves

seed: 0

steps:
  synthetic:
    on_demand: true
    synthetic_cohort: {kind: families}
  cohort:
    import_genotypes: {files: $genotypes}

  tests:
    compare_adjustments:
      cohort: $cohort
      pheno: $samples
      covariates: $covariates
      n_pcs: $n_pcs
      n_variants: $n_variants
      n_null: $n_null
      r2: $r2
    grid:
      trait:
        quantitative: {trait: $quantitative, trait_type: quantitative}
        binary: {trait: $binary, trait_type: binary}
  summaries:
    comparison_table:
    grid:
      trait:
        quantitative: {result: $tests.quantitative}
        binary: {result: $tests.binary}

  figure_1:
    caption: QQ plots without any adjustment for relatedness.
    qq_panels: {of: $tests}
  table_1:
    caption: >-
      P-values for the quantitative trait, with matrices from common variants. The paper's are
      pruned; the unpruned matrix is what `popstrat kinship` makes by default.
    table: &table_1
      of: $summaries
      where: {trait: quantitative, source: ["", common, "common, unpruned"]}
      rows: [method, source]
      values: >-
        n_source_variants, n_tested, p_min, p_q1, p_median, p_mean, p_q3, p_max, share_below_0.05,
        lambda
  figure_2:
    caption: The three methods against each other, for the quantitative trait.
    agreement_figure: {result: $tests.quantitative}
  table_2:
    caption: The same as Table 1 for the binary trait.
    table: {<<: *table_1, where: {trait: binary, source: ["", common, "common, unpruned"]}}
  figure_3:
    caption: The three methods against each other, for the binary trait.
    agreement_figure: {result: $tests.binary}

  # What follows is left out, with the reason, if the cohort has no rare variants.

  table_3:
    caption: P-values for both traits, with matrices from pruned rare variants.
    optional: true
    table: {<<: *table_1, where: {source: rare}, rows: [trait, method]}
  pruned_common:
    prune: {cohort: $cohort, maf_class: common, r2: $r2}
  pruned_rare:
    optional: true
    prune: {cohort: $cohort, maf_class: rare, r2: $r2}
  spectra:
    optional: true
    eigenvalues: {cohort: $cohort, n_variants: $n_variants}
    grid:
      variants:
        common: {maf_class: common, extract: $pruned_common}
        rare: {maf_class: rare, extract: $pruned_rare}
      matrix: [cov, ibs]
  figure_4:
    caption: Scree plots of the covariance and IBS matrices of common and of rare variants.
    scree_panels: {of: $spectra, panels: variants, lines: matrix, n_pcs: 400}
  top_pcs:
    optional: true
    caption: >-
      The share of each matrix's variance in the PCs that were used, its eigenvalues above 1, and
      those that the Tracy-Widom test finds significant.
    table:
      of: $spectra
      where: {pc: $n_pcs}
      rows: [variants, matrix]
      values: [n_variants, cumulative_variance, n_above_1, n_significant]
