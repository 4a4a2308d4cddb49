# Tables 1 to 8 and Figures 1 to 5 of "Adjustment for population stratification via principal
# components in association analysis of rare variants", from any cohort of two ancestry groups.
#   popstrat run rare-variant-paper --set genotypes=FILES --set samples=TABLE --out paper
# Paths start in this file's folder. As it stands, it runs on a synthetic cohort.
title: Adjusting rare-variant tests for stratification with PCs
description: >
  Which variants should the PCs come from? Traits are simulated on the cohort's own genotypes, in
  three regions whose allele frequencies differ between the groups.

settings:
  genotypes: $synthetic.cohort  # VCF, BCF or PLINK files, a pattern such as chr*.vcf.gz, or a store
  samples: $synthetic.samples   # a table of sample IDs, groups and subgroups
  group: super_pop              # its column of continental groups
  subgroup: pop
  case_fraction: {EUR: 0.9, AFR: 0.1}  # under stratification; other groups are left out
  # Each region is searched for, unless given as chr:start-end or as a file with that name in it.
  R1: $windows_19               # 19 low-frequency variants in weak LD
  R2: $windows_40               # 40 in strong LD
  R3: $windows_rare             # 40 rare variants in moderate LD
  chrom:                        # for the search and the PCs of Figure 4; empty means all
  n_variants: 10000             # in each set of PCs
  replicates: 1000
  bootstrap: 200

seed: 0

steps:
  synthetic:
    on_demand: true
    synthetic_cohort: {kind: continents}
  imported:
    import_genotypes: {files: $genotypes}
  cohort:
    select_groups: {cohort: $imported, pheno: $samples, group: $group, names: $case_fraction}

  # The cohort and the three regions

  table_1:
    caption: The samples in each group and subgroup.
    group_sizes: {cohort: $cohort, pheno: $samples, group: $group, subgroup: $subgroup}
  figure_1_data:
    maf_spectrum: {cohort: $cohort, groups: $samples, column: $group, chrom: $chrom}
  figure_1:
    caption: The distribution of minor allele frequencies in each group.
    plot: {result: $figure_1_data}

  runs_of_19:
    on_demand: true
    Windows: {size: 19, step: 5, unit: variants}
  runs_of_40:
    on_demand: true
    Windows: {size: 40, step: 10, unit: variants}
  windows_19:
    on_demand: true
    differentiated_regions:
      <<: &search {cohort: $cohort, pheno: $samples, group: $group, chrom: $chrom}
      regions: $runs_of_19
      maf_class: low
  windows_40:
    on_demand: true
    differentiated_regions: {<<: *search, regions: $runs_of_40, maf_class: low}
  windows_rare:
    on_demand: true
    differentiated_regions: {<<: *search, regions: $runs_of_40, maf_class: rare}
  r1:
    example_region: {regions: $R1, name: R1, ld: weak}
  r2:
    example_region: {regions: $R2, name: R2, ld: strong}
  r3:
    example_region: {regions: $R3, name: R3, ld: moderate}
  regions:
    caption: The three regions.
    table: {of: {R1: $r1, R2: $r2, R3: $r3}, rows: [region, chrom, start], values: end}

  frequencies:
    group_frequencies: {cohort: $cohort, groups: $samples, column: $group}
    grid: &three_regions
      name:
        R1: {region: $r1, maf_class: low}
        R2: {region: $r2, maf_class: low}
        R3: {region: $r3, maf_class: rare}
  figure_2:
    caption: Each group's frequencies of the minor alleles in the three regions.
    frequency_panels:
      of: {R1: $frequencies.R1, R2: $frequencies.R2, R3: $frequencies.R3}
  ld:
    ld_by_group: {cohort: $cohort, pheno: $samples, group: $group}
    grid: *three_regions
  figure_3:
    caption: LD in each group and region. Variants that do not vary in a group are grey.
    ld_panels: {of: $ld}

  # PCs. As in the paper, those of common and low-frequency variants are not pruned.

  low_pruned_loosely:
    prune: {cohort: $cohort, maf_class: low, chrom: $chrom, r2: 0.5}
  low_pruned:
    prune: {cohort: $cohort, maf_class: low, chrom: $chrom, r2: 0.05}
  pcs:
    pca: {cohort: $cohort, n_pcs: 10, n_variants: $n_variants, chrom: $chrom, prune: false}
    grid:
      variants:
        common: {maf_class: common}
        low: {maf_class: low}
        low_0.5: {maf_class: low, extract: $low_pruned_loosely}
        low_0.05: {maf_class: low, extract: $low_pruned}
  default_pcs:
    pca: {cohort: $cohort, n_pcs: 10}
  figure_4:
    caption: The top two PCs of common and of low-frequency variants.
    pc_panels:
      of: {Common variants: $pcs.common, Low-frequency variants: $pcs.low}
      pheno: $samples
      group: $group

  # Type I error and power in the regions of low-frequency variants

  type_1_error:
    simulate:
      <<: &simulation {cohort: $cohort, replicates: $replicates, bootstrap: $bootstrap}
      pheno: $samples
      group: $group
      case_fraction: $case_fraction
      maf_class: low
      n_pcs: [0, 1, 5, 10]
      p_value: [asymptotic, bootstrap]
    grid:
      variants: &two_sets
        common: {pcs: $pcs.common}
        low: {pcs: $pcs.low}
      region:
        R1: {regions: $r1}
        R2: {regions: $r2}
  table_2:
    caption: Type I error at 0.05 under stratification, with PCs of common variants.
    table: &table_2
      of: $type_1_error
      where: {variants: common}
      rows: [region, test]
      columns: [method, n_pcs]
      values: rate
  table_2_low:
    caption: The same with PCs of low-frequency variants, which the paper does not show.
    table: {<<: *table_2, where: {variants: low}}

  power:
    simulate:
      <<: *simulation
      maf_class: low
      n_pcs: [0, 1, 5, 10]
      tests: [score, ssu, ssuw, sum, uminp, t5, fp, vt, erec]
    grid:
      variants: *two_sets
      # Effects are log odds ratios: log 3 = 1.0986, log 2 = 0.6931, log 1.5 = 0.4055.
      scenario:
        k1=8 U(-log 3, log 3): {regions: $r1, causal: 8, effects: [-1.0986, 1.0986]}
        k1=8 U(0, log 3): &r1_8 {regions: $r1, causal: 8, effects: [0, 1.0986]}
        k1=19 U(-log 2, log 2): {regions: $r1, causal: 19, effects: [-0.6931, 0.6931]}
        k1=19 U(0, log 1.5): &r1_19 {regions: $r1, causal: 19, effects: [0, 0.4055]}
        k1=4 U(-log 3, log 3): {regions: $r2, causal: 4, effects: [-1.0986, 1.0986]}
        k1=4 U(0, log 2): &r2_4 {regions: $r2, causal: 4, effects: [0, 0.6931]}
        k1=30 U(-log 2, log 2): {regions: $r2, causal: 30, effects: [-0.6931, 0.6931]}
        k1=30 U(0, log 1.1): &r2_30 {regions: $r2, causal: 30, effects: [0, 0.0953]}
  table_3:
    caption: Power with k1 causal variants and no stratification, with PCs of common variants.
    table: &table_3
      of: $power
      where: {variants: common, test: [score, ssu, ssuw, sum, uminp]}
      rows: [region, scenario, test]
      columns: n_pcs
      values: rate
  table_4:
    caption: Power of Lin and Tang's tests in R1, with PCs of common or low-frequency variants.
    table:
      <<: *table_3
      where: {region: R1, test: [t5, fp, vt, erec]}
      columns: [variants, n_pcs]
  table_5:
    caption: Power as in Table 3, with PCs of low-frequency variants.
    table: {<<: *table_3, where: {variants: low, test: [score, ssu, ssuw, sum, uminp]}}

  # Why PCs of low-frequency variants can cost power

  other_adjustments:
    simulate: {<<: *simulation, maf_class: low, tests: [ssu, sum]}
    grid:
      adjustment:
        none: {}
        groups: {pheno: $samples, covariates: $group}
        subgroups: {pheno: $samples, covariates: $subgroup}
        common: {pcs: $pcs.common, n_pcs: 10}
        default: {pcs: $default_pcs, n_pcs: 10}
        low: {pcs: $pcs.low, n_pcs: 10}
        low_0.5: {pcs: $pcs.low_0.5, n_pcs: 10}
        low_0.05: {pcs: $pcs.low_0.05, n_pcs: 10}
      scenario: &one_direction
        k1=8 U(0, log 3): *r1_8
        k1=19 U(0, log 1.5): *r1_19
        k1=4 U(0, log 2): *r2_4
        k1=30 U(0, log 1.1): *r2_30
  over_adjustment:
    caption: >-
      Power when adjusting for the reported groups or subgroups, or for ten PCs: of unpruned common
      variants, of pruned ones as `popstrat pca` makes them by default, and of low-frequency
      variants that are unpruned or pruned at r² of 0.5 or 0.05.
    table:
      {of: $other_adjustments, rows: [region, scenario, test], columns: adjustment, values: rate}
  scores:
    group_score: {cohort: $cohort, maf_class: low, replicates: $replicates}
    grid:
      variants:
        <<: *two_sets
        low_0.5: {pcs: $pcs.low_0.5}
        low_0.05: {pcs: $pcs.low_0.05}
      scenario: *one_direction
  group_scores:
    caption: >-
      The PC-defined group score against the sum of the region's minor alleles: the median r² and
      p-value over the replicates, and the share of that sum's variance which the ten PCs explain.
    table: {of: $scores, rows: [region, scenario, variants], values: [r2_score, p_value, r2_pcs]}

  # Rare variants. As in the paper they are pruned, and from other chromosomes than R3's.

  away_from_r3:
    other_chromosomes: {cohort: $cohort, regions: $r3}
  rare_pcs:
    pca:
      cohort: $away_from_r3
      maf_class: rare
      n_variants: $n_variants
      n_pcs: 50
      refit: false
  figure_5:
    caption: The top three PCs of pruned rare variants.
    pc_panels: {of: {Rare variants: $rare_pcs}, pheno: $samples, group: $group, n_pcs: 3}
  significance:
    tracy_widom: {pcs: $rare_pcs, cohort: $away_from_r3}
  by_group:
    anova: {pcs: $rare_pcs, groups: $samples, column: $group}
  by_subgroup:
    anova: {pcs: $rare_pcs, groups: $samples, column: $subgroup}
  table_6:
    caption: P-values of the top PCs of rare variants. A 0 is too small to hold, below 1e-308.
    table:
      of: {Tracy-Widom: $significance, ANOVA of groups: $by_group, ANOVA of subgroups: $by_subgroup}
      where: {pc: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20]}
      rows: pc
      columns: label
      values: p_value

  clusters:
    cluster_samples: {pcs: $rare_pcs, groups: $samples, column: $subgroup}
    grid:
      pcs_used:
        10 PCs: {n_pcs: 10}
        20 PCs: {n_pcs: 20}
        50 PCs: {n_pcs: 50}
  best_clusters:
    best: {of: $clusters, by: rand_index}
  table_7:
    caption: The samples of each subgroup in each cluster, for the highest Rand index below.
    table: {of: $best_clusters, rows: groups, columns: clusters, values: cross_table}
  rand_indices:
    caption: Agreement of the clusters with the subgroups.
    table: {of: $clusters, rows: label, values: [rand_index, adjusted_rand_index]}

  rare_rates:
    simulate:
      <<: *simulation
      regions: $r3
      maf_class: rare
      pcs: $rare_pcs
      n_pcs: [0, 1, 10, 20]
      tests: [score, ssu, ssuw, sum, uminp, t1, fp, vt, erec]
    grid:
      measure:
        type I error: {pheno: $samples, group: $group, case_fraction: $case_fraction}
        power: {causal: 15, effects: [0, 1.0986]}
  table_8:
    caption: Type I error and power in R3, with PCs of rare variants. T5 equals T1 here.
    table: {of: $rare_rates, rows: test, columns: [measure, n_pcs], values: rate}
