"""Join a kinship matrix to a cohort's samples."""

from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.io.kinship import Kinship, KinshipLike, read_kinship
from popstrat_dask.io.samples import match_samples
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.typing import Ints


def join_kinship(cohort: Cohort, kinship: KinshipLike) -> tuple[Cohort, Relatedness]:
    """Keep the samples that are in the matrix, and return their kinship in the cohort's order."""
    matrix = read_kinship(kinship)
    selected = select_matrix_samples(cohort, matrix)
    return selected, Relatedness.from_matrix(
        matrix.take(find_matrix_rows(selected, matrix)[selected.sample_rows])
    )


def select_matrix_samples(cohort: Cohort, matrix: Kinship) -> Cohort:
    """Drop the samples that the matrix lacks, and count them in the run summary."""
    is_in_matrix = find_matrix_rows(cohort, matrix)[cohort.sample_rows] >= 0
    return cohort.take_samples(is_in_matrix, "not in the kinship matrix")


def find_matrix_rows(cohort: Cohort, matrix: Kinship) -> Ints:
    """Return the matrix's row, or -1, for each sample of the cohort's whole store."""
    # Against the whole store, so that an earlier selection is not reported as a mismatch.
    return match_samples(cohort.store.samples, matrix.samples, "the kinship matrix")[0]
