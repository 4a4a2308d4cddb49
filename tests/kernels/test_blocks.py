import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from popstrat_dask.kernels import blocks, products, subset
from popstrat_dask.kernels.encode import encode_calls
from tests.helpers import as_float, draw_random_codes, from_codes

SEEDS = st.integers(0, 2**31)
CODES = st.builds(
    draw_random_codes,
    SEEDS,
    m=st.integers(1, 220),
    n=st.sampled_from([1, 2, 63, 64, 65, 128, 300, 700]),
    missing=st.sampled_from([0, 0.01, 0.3]),
)


def count_each_code(codes):
    return np.stack([(codes == code).sum(axis=1) for code in range(4)], axis=1)


@given(CODES)
def test_packing_round_trips(codes):
    block = from_codes(codes)
    assert_array_equal(blocks.to_codes(block), codes)
    assert_array_equal(blocks.count_block_codes(block), count_each_code(codes))
    concatenated = blocks.concatenate_blocks([block, from_codes(codes[::-1])])
    assert_array_equal(blocks.to_codes(concatenated), np.vstack([codes, codes[::-1]]))


def test_rare_variants_use_lists_and_frequent_variants_use_planes():
    codes = np.zeros((2, 640), np.uint8)
    codes[0, :3], codes[1, :300] = 1, 1
    block = from_codes(codes)
    assert block.row.tolist() == [-1, 0]
    assert len(block.carriers) == 3


@given(CODES, SEEDS, st.sampled_from([0.02, 0.5, 0.98, 1]))
def test_take_equals_indexing(codes, seed, keep_fraction):
    rng = np.random.default_rng(seed)
    m, n = codes.shape
    rows, flip, keep = rng.integers(m, size=m), rng.random(m) < 0.3, rng.random(n) < keep_fraction
    keep[rng.integers(n)] = True
    block, mask = from_codes(codes), blocks.pack_bits(keep)
    expected = codes[rows][:, keep]
    expected = np.where(flip[:, None] & (expected != 3), 2 - expected, expected)
    actual = subset.take_subset(block, rows, mask, flip)
    assert_array_equal(blocks.to_codes(actual), expected)
    assert_array_equal(blocks.to_planes(actual), blocks.to_planes(from_codes(expected)))
    assert_array_equal(blocks.count_block_codes(block, mask), count_each_code(codes[:, keep]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 2e-3)])
@given(CODES, SEEDS, st.integers(1, 20))
def test_products_equal_dense_products(dtype, tolerance, codes, seed, k):
    rng = np.random.default_rng(seed)
    m, n = codes.shape
    values, x, y = (rng.normal(size=s).astype(dtype) for s in [(m, 4), (n, k), (m, k)])
    block, dense = from_codes(codes), np.take_along_axis(values, codes.astype(int), axis=1)
    assert_array_equal(products.expand_block(block, values), dense)
    assert_allclose(products.multiply_block(block, values, x), dense @ x, atol=tolerance)
    assert_allclose(
        products.multiply_block_transposed(block, values, y), dense.T @ y, atol=tolerance
    )


def test_standardised_values_match_formula():
    codes = draw_random_codes(1, missing=0.05)
    codes[0] = 0
    g = as_float(codes)
    p = np.nanmean(g, axis=1, keepdims=True) / 2
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num((g - 2 * p) / np.sqrt(2 * p * (1 - p)))
    block = from_codes(codes)
    assert_allclose(
        products.expand_block(block, products.compute_standardised_values(block)),
        expected,
        atol=1e-12,
    )


@pytest.mark.parametrize(
    ("call", "hemizygous", "code", "copies", "alleles"),
    [
        ((0, 1), False, 1, 1, 2),
        ((1, 2), False, 1, 1, 2),
        ((2, 2), False, 0, 0, 2),
        ((-1, -1), False, 3, 0, 0),
        ((1, -2), False, 2, 1, 1),
        ((-1, -2), True, 3, 0, 0),
        ((-1, 1), False, 3, 1, 1),
        ((0, -1), False, 3, 0, 1),
        ((1, -1), True, 2, 1, 1),
        ((1, 1, 0), False, 1, 2, 3),
    ],
)
def test_encode_calls_returns_code_and_allele_counts(call, hemizygous, code, copies, alleles):
    planes, *counts, _ = encode_calls(
        np.array([[call]], np.int8), np.array([0]), np.array([1], np.int16), np.array([hemizygous])
    )
    assert planes[0, 0, 0] + 2 * planes[0, 1, 0] == code
    assert [c[0] for c in counts] == [copies, alleles]
