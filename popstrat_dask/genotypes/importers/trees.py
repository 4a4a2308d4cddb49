"""Tree sequences, one for each contig, decoded by tskit."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import dask
import numpy as np
import pandas as pd
import tskit

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import files, source
from popstrat_dask.genotypes.importers.source import RecordBatch, ScanPlan, Source
from popstrat_dask.storage.fingerprints import fingerprint_metadata


class Trees(Source):
    """A tree sequence or its file. Samples and positions are those of its `write_vcf`."""

    def __init__(
        self, trees: tskit.TreeSequence | str, contig: str, sample_names: Sequence[str] | None
    ) -> None:
        self.trees = trees
        self.contig = contig
        self.sample_names = sample_names
        self.task_calls = dask.config.get("popstrat.import.tree-task-calls", 2**30)
        self.name = trees if isinstance(trees, str) else f"The tree sequence of contig {contig}"

    def get_version(self) -> object:
        if isinstance(self.trees, str):
            return self.contig, self.task_calls, fingerprint_metadata(self.trees)
        return self.contig, self.task_calls, hashlib.sha256(pickle.dumps(self.trees)).hexdigest()

    def read_samples(self) -> pd.DataFrame:
        default_names = self._load_trees()[1].individuals_name
        names = default_names if self.sample_names is None else self.sample_names
        if len(names) != len(default_names):
            raise InputError(
                f"{self.name} has {len(default_names):,} individuals, but sample_names has "
                f"{len(names):,} names."
            )
        return pd.DataFrame({"sample_id": [str(name) for name in names]}, dtype=object)

    def plan_scan(self) -> ScanPlan:
        trees, model = self._load_trees()
        step = max(1, self.task_calls // len(model.individuals_nodes))
        return ScanPlan([slice(i, i + step) for i in range(0, trees.num_sites, step)])

    def read_batches(self, partition: slice) -> Iterator[RecordBatch]:
        trees, model = self._load_trees()
        nodes = model.individuals_nodes  # (samples, ploidy), negative beyond a sample's ploidy
        is_present = nodes.ravel() >= 0
        columns = slice(None) if is_present.all() else is_present
        variant = tskit.Variant(trees, samples=nodes.ravel()[is_present], isolated_as_missing=True)
        site_indices = iter(range(trees.num_sites)[partition])
        while batch := list(islice(site_indices, source.get_batch_size(len(nodes)))):
            genotype = np.full((len(batch), nodes.size), source.FILL, np.int8)
            ref, alt = [], []
            for row, site in zip(genotype, batch, strict=True):
                variant.decode(site)
                row[columns] = variant.genotypes
                # None marks missing data; an empty allele would be read as padding.
                ref_allele, *alt_alleles = (a or "." for a in variant.alleles if a is not None)
                ref.append(ref_allele)
                alt.append("\t".join(alt_alleles))
            site_count = len(batch)
            position = model.transformed_positions[batch]
            sites = source.build_site_columns(
                [self.contig] * site_count, position, ["."] * site_count, ref, alt
            )
            source.validate_allele_counts(self.name, sites)
            genotype = genotype.reshape(site_count, *nodes.shape)
            phased = np.ones(genotype.shape[:2], bool)
            yield RecordBatch(sites, {source.GENOTYPE: genotype, source.PHASED: phased}, Counter())

    def _load_trees(self) -> tuple[Any, Any]:
        try:
            trees = self.trees
            if isinstance(trees, str):
                with files.ensure_local_file(trees) as path:
                    trees = tskit.load(path)
            if trees.num_samples == 0:
                raise ValueError("it has no samples")
            return trees, trees.map_to_vcf_model()
        except (tskit.FileFormatError, tskit.LibraryError, EOFError, ValueError) as error:
            raise InputError(f"{self.name} is truncated or unusable: {error}") from error
