import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import popstrat_dask as ps
from popstrat_dask.report import structure_figures as figures
from tests.helpers import build_genotype_dataset
from tests.structure.synthetic import make_sample_ids, simulate_populations

CODES = simulate_populations(0, m=1500, n=80, fst=0.1)
COHORT = build_genotype_dataset(np.hstack([CODES, CODES[:, :1]]), contigs=("1", "2"))
GROUPS = pd.Series(
    ["$a^$", "_b"] * 40, make_sample_ids(range(80))
)  # neither mathematics, nor to be hidden


@pytest.fixture(scope="module")
def pca_result():
    return ps.pca(COHORT, n_pcs=3, r2=0.5)


def render_axes(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return figure.axes


def test_every_sample_is_plotted_once_in_each_panel(pca_result):
    figure = figures.pc_figure(pca_result, GROUPS)
    for ax, columns in zip(render_axes(figure), ([0, 1], [1, 2]), strict=True):
        points = np.vstack([layer.get_offsets() for layer in ax.collections])
        assert_allclose(
            np.sort(points, 0), np.sort(pca_result.sample_eigenvector.values[:, columns], 0)
        )
    assert len(figure.legends[0].texts) == 4  # two groups, the unlabelled and the projected


def test_bic_and_cluster_figures_match_result(pca_result):
    clusters = ps.cluster_samples(pca_result, max_clusters=3)
    assert_allclose(
        [line.get_ydata() for line in render_axes(figures.bic_figure(clusters))[0].lines],
        clusters.bic,
    )
    assert len(figures.pc_figure(pca_result, clusters).legends[0].texts) == 3


def test_scree_and_loadings(pca_result):
    eigenvalue_axes, cumulative_axes = render_axes(
        figures.scree_figure({"a": pca_result, "b": ps.pca(COHORT, refit=False)})
    )
    assert_allclose(eigenvalue_axes.lines[0].get_ydata(), pca_result.eigenvalue)
    assert cumulative_axes.lines[0].get_ydata()[-1] == pytest.approx(
        pca_result.variance_explained.sum()
    )
    for component, ax in enumerate(render_axes(figures.loadings_figure(pca_result))):
        assert_allclose(
            ax.collections[0].get_offsets()[:, 1], abs(pca_result.variant_loading[:, component])
        )


def test_kinship_and_relatives():
    matrix = ps.kinship(COHORT, matrix="king")
    assert_allclose(
        render_axes(figures.kinship_figure(matrix))[0].images[0].get_array(), matrix.similarity
    )
    (ax,) = render_axes(figures.relatives_figure(ps.related_pairs(COHORT, threshold=0.2)))
    assert ax.collections[0].get_offsets().tolist() == [[0, 0.5]]


def test_frequencies_and_ld():
    (ax,) = render_axes(figures.spectrum_figure(ps.maf_spectrum(COHORT, GROUPS)))
    assert_allclose([line.get_ydata().sum() for line in ax.lines], [1, 1])
    table = ps.group_frequencies(COHORT, "1:1-2000", GROUPS)
    (ax,) = render_axes(figures.frequencies_figure(table))
    assert_allclose(np.concatenate([line.get_ydata() for line in ax.lines]), table["frequency"])
    ld = ps.ld_matrix(COHORT, "1:1-2000")
    assert_allclose(render_axes(figures.ld_figure(ld))[0].images[0].get_array(), ld.r2)
