"""Parsing and validation of a study file."""

import codecs

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import popstrat_dask as ps
from popstrat_dask.study.calls import inspect_function, list_call_names
from popstrat_dask.study.document import read_document, strip_locations
from popstrat_dask.study.plan import BUILT_IN_DIRECTORY, read_study


def read_options(small_study, changes=None):
    steps = read_study(small_study.file, changes or {}, None).steps
    return {name: step.options for name, step in steps.items()}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("title", "titel", "line 1: Unknown key 'titel'. Did you mean 'title'"),
        ("pca:", "pac:", "line 10: Unknown key 'pac'. Did you mean 'pca'"),
        ("caption", "captoin", "line 12: .* Did you mean 'caption'"),
        (
            "trait:",
            "triat:",
            "line 17: Unknown option of region_tests 'triat'. Did you mean 'trait'",
        ),
        ("prune: no", "maf_clas: rare", "line 10: .* Did you mean 'maf_class'"),
        ("prune: no", "maf_class: rar", "line 10: .* Did you mean 'rare'"),
        ("p_value: asymptotic", "tests: [ssu, skta]", "line 19: .* Did you mean 'skat'"),
        ("pcs: $pcs", "pcs: $psc", "line 18: .* Did you mean 'pcs'"),
        ("  n_pcs: 2\n", "  n_pcs: 2\n  npcs: 3\n", "line 6: .*no step uses.* mean 'n_pcs'"),
        ("n_pcs: 2", "n_pcs: two", "line 5: n_pcs is 'two', but must be a valid integer"),
        ("n_pcs: 2", "n_pcs: 2.5", "line 5: n_pcs is '2.5'"),
        ("prune: no", "r2: nan", "line 10: r2 is 'nan', but must be a finite number"),
        ("      pcs: $pcs", "      trait: x", "line 18: 'trait' is given twice.*line 17"),
        ("  hits:", "  pcs:", "line 11: 'pcs' is given twice.*line 9"),
        ("      trait: sbp\n", "", "line 11: hits lacks trait"),
        ("data/genes.bed", "genes.bed", r"line 15: There is no file .*study/genes\.bed"),
        ("data/a.bed", "data/b*.vcf", "line 3: There is no file"),
        ("data/a.bed", "data/a.pgen", "line 3: There is no file"),
        ("pcs: $pcs", "pcs: $cohort", "line 18: pcs cannot take a Cohort"),
        ("pheno: $samples", "pheno: [a, b]", "line 16: pheno takes one path"),
        ("{cohort: $cohort,", "{cohort: $hits,", "line 10: The step hits must come before"),
        ("{files: $genotypes}", "{files: $genotypes, store: x}", "line 8: Unknown option"),
        ("prune: no}", "prune: no}\n    prune: {}", "line 9: A step makes one call"),
        ("  hits:", "  ../hits:", "line 11: Name the step"),
        ("  hits:", "  samples:", "line 11: .* both a step and a setting"),
        ("      trait", "\ttrait", "line 17: YAML indents with spaces"),
        ("$genotypes}", "$genotypes", "line 9: this is not valid YAML"),
        ("title: Small", "title: &a [*a]", "nested too deeply"),
        ("title: Small", "seed: -1", "line 1: seed is '-1'"),
        ("prune: no}", "prune: no}\n    grid: {n_pcs: [1, 2]}", "n_pcs is set twice"),
        ("prune: no}", "prune: no}\n    grid: {seed: [1, 1]}", "too like another's"),
        ("prune: no}", "prune: no}\n    grid: {sede: [1, 2]}", "line 11: .* Did you mean 'seed'"),
    ],
)
def test_invalid_file_is_reported_with_line_number_before_any_work(small_study, old, new, message):
    small_study.edit_file(old, new)
    with pytest.raises(ps.InputError, match=message):
        small_study.run_study()
    assert not small_study.out.exists()


def test_oversized_grid_and_exponential_alias_are_rejected(small_study):
    hundred = list(range(100))
    small_study.edit_file(
        "prune: no}", f"prune: no}}\n    grid: {{seed: {hundred}, window: {hundred}}}"
    )
    with pytest.raises(ps.InputError, match="up to 5,000 steps"):
        small_study.run_study()
    lines = [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12)]
    small_study.file.write_text("\n".join(["a0: &a0 x", *lines]))
    with pytest.raises(ps.InputError, match="alias repeats too much"):
        small_study.run_study()


def test_option_type_determines_conversion(small_study):
    small_study.edit_file(
        "",
        "  rates:\n    simulate: {cohort: $cohort, regions: 1:100-900, alpha: 1e-4, group: no,"
        " chrom: 1, covariates: [007, 1e5, $$x], case_fraction: {NO: .5, 007: 1}, replicates: 010,"
        " keep: [001, true], keep_failed: yes, causal: ~}\n",
    )
    actual = read_options(small_study)["rates"]
    del actual["cohort"]
    assert actual == {
        "regions": "1:100-900",
        "alpha": 0.0001,
        "group": "no",
        "chrom": "1",
        "covariates": ["007", "1e5", "$x"],
        "case_fraction": {"NO": 0.5, "007": 1.0},
        "replicates": 10,
        "keep": ["001", "true"],
        "keep_failed": True,
        "seed": 0,
    }
    assert read_options(small_study)["pcs"]["prune"] is False


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("  ", "\xa0 ").replace(": ", ":\xa0").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace(": ", ":\t").replace("\n", "\t\n\t\n\t# é\n").encode("cp1252"),
    ],
)
def test_encoding_and_whitespace_do_not_affect_options(small_study, encode):
    expected = read_options(small_study)
    small_study.file.write_bytes(encode(small_study.text))
    assert read_options(small_study) == expected


words = st.sampled_from(["no", "007", "1e-4", "4:00", "null", "", "a b", "é", "2020-01-01", "#"])
trees = st.recursive(
    words, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=8
)


@given(trees)
def test_strings_round_trip_through_yaml(tmp_path_factory, tree):
    file = tmp_path_factory.mktemp("yaml") / "a.yaml"
    file.write_text(yaml.safe_dump(tree))
    assert strip_locations(read_document(file)) == tree


def test_paths_are_relative_to_their_source(small_study, monkeypatch):
    monkeypatch.chdir(small_study.data)
    assert read_options(small_study)["hits"]["pheno"].path == str(small_study.data / "samples.tsv")
    assert read_options(small_study, {"samples": "samples.tsv"}) == read_options(small_study)
    with pytest.raises(ps.InputError, match="Setting samples: There is no file"):
        read_options(small_study, {"samples": "data/samples.tsv"})


@pytest.mark.parametrize("name", ["data/a", "data/a.fam", "data/a*.bed", "data/a.*"])
def test_every_file_of_a_plink_set_is_an_input(small_study, name):
    small_study.edit_file("data/a.bed", name)
    members = read_options(small_study)["cohort"]["files"].members
    assert members == tuple(
        str(small_study.data / f"a.{suffix}") for suffix in ("bed", "bim", "fam")
    )


def test_grid_is_product_of_axes_and_explicit_keys_override_merged_keys(small_study):
    small_study.edit_file(
        "",
        "  more:\n    pca: {<<: {cohort: $cohort, n_pcs: 9}, n_pcs: 3}\n"
        "    grid: {r2: [0.5, 0.1], kind: {a: {matrix: ibs, seed: 4}, b: }}\n",
    )
    cells = {
        name: (values["n_pcs"], values["r2"], values.get("matrix"), values["seed"])
        for name, values in read_options(small_study).items()
        if name.startswith("more.")
    }
    assert cells == {
        "more.0.5.a": (3, 0.5, "ibs", 4),
        "more.0.5.b": (3, 0.5, None, 0),
        "more.0.1.a": (3, 0.1, "ibs", 4),
        "more.0.1.b": (3, 0.1, None, 0),
    }


def test_every_public_function_can_be_described():
    assert {"pca", "calibrate", "simulate", "plot"} <= set(list_call_names())
    for name in list_call_names():
        assert inspect_function(name).options, name
    assert inspect_function("write_gwas").options == inspect_function("gwas").options


@pytest.mark.parametrize(
    "file", sorted(BUILT_IN_DIRECTORY.glob("*.yaml")), ids=lambda file: file.stem
)
def test_built_in_study_simulates_only_missing_inputs(small_study, file):
    assert "synthetic" in read_study(file.stem, {}, None).steps
    values = {"genotypes": small_study.data / "a.bed"}
    with pytest.raises(ps.InputError, match="belongs to the synthetic cohort"):
        read_study(file.stem, values, None)
    values["samples"] = small_study.data / "samples.tsv"
    values |= {"genes": small_study.data / "genes.bed"} if file.stem == "association" else {}
    assert "synthetic" not in read_study(file.stem, values, None).steps
