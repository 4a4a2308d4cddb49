"""The interface and the result type of single-variant tests."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from popstrat_dask.kernels.blocks import MISSING, Block, count_block_codes
from popstrat_dask.typing import Floats, Ints

METHODS = (
    "none",
    "linear",
    "logistic",
    "firth",
    "firth_saddlepoint",
    "emmax",
    "score",
    "saddlepoint",
)


class Effects(NamedTuple):
    """The (m,) results of a block, for the allele that it counts. NaN where there is no test."""

    beta: Floats
    standard_error: Floats
    log_p: Floats  # natural
    method: Ints  # an index into `METHODS`
    n: Ints  # samples in the fit
    case_count: Ints | None = None  # cases among those, for a binary trait


class VariantTest(Protocol):
    """A fitted null model that tests variants one at a time. It is broadcast to the workers."""

    def estimate_effects(self, block: Block) -> Effects:
        """Test each variant of a block."""


@dataclass(frozen=True)
class CaseControlTest:
    """A test of a binary trait that also counts the cases in each variant's fit."""

    test: VariantTest
    case_mask: Ints  # one bit per sample

    def estimate_effects(self, block: Block) -> Effects:
        effects, counts = (
            self.test.estimate_effects(block),
            count_block_codes(block, self.case_mask),
        )
        # Regression excludes the samples without a call, whereas a mixed model imputes them.
        excluded_count = np.where(effects.n < block.n_samples, counts[:, MISSING], 0)
        return effects._replace(case_count=counts.sum(1, dtype=np.int32) - excluded_count)


def encode_method(name: str, beta: Floats) -> Ints:
    """Return the `method` of variants that all had the same test, or none where β is NaN."""
    return np.int8(METHODS.index(name)) * ~np.isnan(beta)
