from .advice import calibrate
from .association.comparison import compare_adjustments, comparison_table
from .association.inflation import inflation
from .association.membership import Windows
from .association.region_variants import region_variants
from .association.regions import differentiated_regions, region_tests
from .association.single.gwas import gwas, write_gwas
from .cluster.connection import connect
from .demonstration import demo
from .exceptions import (
    ConvergenceError,
    InputError,
    InsufficientDataError,
    InsufficientMemoryError,
    StoreError,
)
from .execution.checkpoints import checkpoint
from .genotypes.cohort import Cohort, open_cohort
from .genotypes.importers.convert import import_genotypes
from .genotypes.verification import verify_store
from .io.covariate_table import write_covariates
from .io.kinship import read_kinship
from .io.loadings import write_pca
from .io.pcs import read_pcs
from .io.regions import read_regions
from .report.datasets import to_sgkit
from .report.kinds import plot
from .report.storage import load, save
from .report.summary import summary
from .results.run_summary import RunSummary
from .simulation.simulate import simulate
from .simulation.synthetic import synthetic_cohort
from .structure.clusters import cluster_samples, rand_indices
from .structure.frequencies import maf_classes, variants
from .structure.groups import maf_spectrum
from .structure.kinship import kinship, write_gcta, write_kinship
from .structure.locus import group_frequencies, ld_matrix
from .structure.pca import pca
from .structure.projection import project
from .structure.pruning import prune
from .structure.relatives import related_pairs, sparse_kinship
from .structure.significance import anova, tracy_widom
from .study.run import run_study

__all__ = [
    "Cohort",
    "ConvergenceError",
    "InputError",
    "InsufficientDataError",
    "InsufficientMemoryError",
    "RunSummary",
    "StoreError",
    "Windows",
    "anova",
    "calibrate",
    "checkpoint",
    "cluster_samples",
    "compare_adjustments",
    "comparison_table",
    "connect",
    "demo",
    "differentiated_regions",
    "group_frequencies",
    "gwas",
    "import_genotypes",
    "inflation",
    "kinship",
    "ld_matrix",
    "load",
    "maf_classes",
    "maf_spectrum",
    "open_cohort",
    "pca",
    "plot",
    "project",
    "prune",
    "rand_indices",
    "read_kinship",
    "read_pcs",
    "read_regions",
    "region_tests",
    "region_variants",
    "related_pairs",
    "run_study",
    "save",
    "simulate",
    "sparse_kinship",
    "summary",
    "synthetic_cohort",
    "to_sgkit",
    "tracy_widom",
    "variants",
    "verify_store",
    "write_covariates",
    "write_gcta",
    "write_gwas",
    "write_kinship",
    "write_pca",
]
