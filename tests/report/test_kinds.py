"""Results of every kind plot, summarise, save and load."""

import json
import subprocess
import sys
import zipfile

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import popstrat_dask as ps
from popstrat_dask.report.kinds import KINDS
from popstrat_dask.report.methods import describe_methods
from tests.helpers import build_genotype_dataset, draw_random_codes

# A calibration is too slow to compute here. Its notebook plots it.
parametrize_kinds = pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if kind != "calibration"]
)


@parametrize_kinds
def test_every_figure_is_drawn_with_data(get_result, kind):
    for name in KINDS[kind].figures:
        figure = get_result(kind).popstrat.plot(name)
        figure.draw_without_rendering()  # a name that was read as mathematics fails here
        assert figure.axes[0].has_data()


@parametrize_kinds
def test_summary_lists_entries_and_escapes_html(get_result, kind):
    result = get_result(kind)
    assert result.attrs["kind"] == kind
    summary = result.popstrat.summary()
    assert repr(summary).startswith(KINDS[kind].title)
    assert all(f"{line}: " in repr(summary) for line in result.attrs["account"])
    assert not any(tag in summary._repr_html_() for tag in ("<script>", "<i>", "<b>"))
    assert "None" not in describe_methods([result.attrs])


@parametrize_kinds
def test_save_and_load_round_trip(get_result, kind, tmp_path):
    result = get_result(kind)
    result.popstrat.save(tmp_path / "result")
    loaded = ps.load(tmp_path / "result")
    assert loaded.attrs == json.loads(json.dumps(result.attrs))
    assert list(loaded.attrs["account"]) == list(result.attrs["account"])
    if isinstance(result, xr.Dataset):
        xr.testing.assert_equal(loaded, result)
        assert {n: v.dtype for n, v in loaded.variables.items()} == {
            n: v.dtype for n, v in result.variables.items()
        }
    else:
        pd.testing.assert_frame_equal(loaded, result)
    assert repr(ps.summary(loaded)) == repr(ps.summary(result))


def test_summary_of_a_scan_starts_with_its_best_row(get_result):
    scan = get_result("gwas")
    best = scan.loc[scan["p_value"].idxmin()]
    top_row = repr(ps.summary(scan)).splitlines()[3].split()
    assert top_row[0] == best["variant_id"]
    assert float(top_row[-2]) == pytest.approx(best["p_value"], rel=0.05)


@pytest.mark.parametrize("kind", ["regions", "gwas"])
def test_empty_scan_has_summary_and_figures(get_result, kind):
    scan = get_result(kind)
    for rows in (scan[scan["p_value"] < 1e-30], scan[scan["p_value"].isna()]):
        assert "p_value" in repr(ps.summary(rows))
        assert "p_value" in ps.summary(rows)._repr_html_()
        for name in KINDS[kind].figures:
            figure = ps.plot(rows, name)
            figure.draw_without_rendering()
            assert "log" in figure.axes[0].get_ylabel()


def test_empty_spectrum_has_empty_figure(get_result):
    assert not ps.plot(get_result("maf_spectrum")[:0]).axes[0].has_data()


def test_display_computes_nothing():
    computed_chunks = []

    def record_chunk(chunk):
        computed_chunks.append(chunk.shape)
        return chunk

    def track_variable(source, name):
        """Record each evaluation of a chunk of `source[name]`, under any scheduler."""
        chunks = source[name].chunk().data
        tracked = da.map_blocks(record_chunk, chunks, meta=da.utils.meta_from_array(chunks))
        return source.assign({name: source[name].copy(data=tracked)})

    genotypes = build_genotype_dataset(draw_random_codes(0), chunk=50)
    matrix = track_variable(ps.kinship(genotypes), "similarity")
    cohort = ps.open_cohort(track_variable(genotypes, "call_genotype"))
    for displayed in (matrix.popstrat.summary(), cohort):
        assert "150" in repr(displayed)
        assert "150" in displayed._repr_html_()
    assert computed_chunks == []

    # Both arrays are tracked: reading them is recorded.
    matrix.compute()
    assert computed_chunks == [(150, 150)]
    ps.variants(cohort)
    assert len(computed_chunks) > 1


def test_accessor_does_not_import_matplotlib_nor_cli_pandas():
    code = (
        "import sys, popstrat_dask as ps, popstrat_dask.cli as cli; cli.load_commands();"
        "assert 'pandas' not in sys.modules; ps.pca; import pandas, xarray;"
        "assert pandas.DataFrame.popstrat and xarray.Dataset.popstrat;"
        "assert 'matplotlib' not in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_invalid_arguments_raise_input_error(get_result, tmp_path):
    with pytest.raises(ps.InputError, match="not a result"):
        ps.plot(pd.DataFrame({"a": [1]}))
    with pytest.raises(ps.InputError, match="Did you mean 'scree'"):
        ps.plot(get_result("pca"), "scre")
    with pytest.raises(ps.InputError, match=r"must end in \.parquet"):
        ps.save(get_result("regions"), tmp_path / "hits.tsv")
    with pytest.raises(ps.InputError, match="existing file"):
        ps.load(tmp_path / "hits.tsv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["pca", "regions"])
def test_damaged_file_raises(get_result, kind, tmp_path):
    path = tmp_path / "result"
    ps.save(get_result(kind), path)
    for content in (path.read_bytes()[:-40], b"", b"a\tb\n1\t2\n"):
        path.write_bytes(content)
        with pytest.raises(ps.InputError, match="damaged"):
            ps.load(path)


def test_pickled_arrays_are_not_read(get_result, tmp_path):
    ps.save(get_result("pca"), tmp_path / "good.npz")
    with np.load(tmp_path / "good.npz") as arrays:
        as_objects = dict(arrays) | {"eigenvalue": arrays["eigenvalue"].astype(object)}
    np.savez(tmp_path / "pickled.npz", **as_objects)
    assert zipfile.is_zipfile(tmp_path / "pickled.npz")
    with pytest.raises(ps.InputError, match="not a result"):
        ps.load(tmp_path / "pickled.npz")


def test_save_and_load_accept_url(get_result):
    for kind in ("pca", "regions"):
        ps.save(get_result(kind), f"memory://results/{kind}")
        assert ps.load(f"memory://results/{kind}").equals(get_result(kind))
