"""What a run used, left out and found: `RunSummary` for programs, and the account for people.

An analysis collects `SummaryEntries` in order. The type of a key says what the entry is, so no
logic depends on its wording. A plain string key is a note, which only people read.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, Self

import numpy as np

NOT_TESTED = "not tested"  # the reason of what stays in a result, but without a p-value


class Metric(Enum):
    """An entry that has a field in `RunSummary`, named as the member is. The value is its label."""

    SAMPLE_COUNT = "samples used"
    VARIANT_COUNT = "variants used"
    REGION_VARIANT_COUNT = "variants in a region"
    REGION_COUNT = "regions tested"
    PC_COUNT = "PCs"
    GROUP_COUNT = "groups"
    HERITABILITY = "pseudo-heritability"
    CAUSAL_GENE = "causal gene"
    ADVICE = "advice"
    IS_MOSTLY_RELATED = "all samples fitted"  # true wherever it occurs; the value explains it

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Dropped:
    """The key of a count of `subject`, such as "samples", that were left out for `reason`."""

    subject: str
    reason: str
    scope: str = ""  # a prefix of the label, such as the trait's name

    def __str__(self) -> str:
        outcome = NOT_TESTED if self.reason == NOT_TESTED else f"dropped: {self.reason}"
        return f"{self.scope}{self.subject} {outcome}"


@dataclass(frozen=True)
class Caution:
    """The key of a finding that a report must show prominently."""

    label: str
    scope: str = ""

    def __str__(self) -> str:
        return self.scope + self.label


type SummaryKey = Metric | Dropped | Caution | str
type SummaryValue = int | float | str
type SummaryEntries = dict[SummaryKey, SummaryValue]


class Exclusion(NamedTuple):
    """Samples, variants, regions or columns that were left out: their count, or their names."""

    subject: str
    reason: str
    value: SummaryValue
    scope: str

    @property
    def label(self) -> str:
        return str(Dropped(self.subject, self.reason, self.scope))


@dataclass(frozen=True)
class RunSummary:
    """The figures of one run. A field that does not apply to the analysis is None.

    Attributes
    ----------
    sample_count, variant_count
        The samples and variants that passed every filter.
    region_variant_count, region_count
        The variants within a region, and the regions that have a p-value.
    pc_count, group_count
        The PCs that were computed, and the groups that were compared.
    heritability
        The pseudo-heritability of a linear mixed model.
    causal_gene
        The gene that affects the traits of a synthetic cohort.
    advice
        The recommendation of a calibration.
    is_mostly_related
        Whether a PCA found too few unrelated samples to fit the PCs to them alone.
    exclusions
        What was left out. A sample or variant is counted under the first filter that it fails.
    cautions
        Reasons to distrust part of the result.
    """

    sample_count: int | None = None
    variant_count: int | None = None
    region_variant_count: int | None = None
    region_count: int | None = None
    pc_count: int | None = None
    group_count: int | None = None
    heritability: float | None = None
    causal_gene: str | None = None
    advice: str | None = None
    is_mostly_related: bool | None = None
    exclusions: tuple[Exclusion, ...] = ()
    cautions: tuple[str, ...] = ()

    @classmethod
    def from_entries(cls, entries: Mapping[Any, SummaryValue]) -> Self:
        """Collect the typed entries."""
        metrics: dict[str, Any] = {}
        exclusions, cautions = [], []
        for key, value in entries.items():
            value = value.item() if isinstance(value, np.generic) else value
            match key:
                case Metric.IS_MOSTLY_RELATED:
                    metrics["is_mostly_related"] = True
                case Metric():
                    metrics[key.name.lower()] = value
                case Dropped(subject, reason, scope):
                    exclusions.append(Exclusion(subject, reason, value, scope))
                case Caution():
                    cautions.append(f"{key}: {value}.")
        return cls(**metrics, exclusions=tuple(exclusions), cautions=tuple(cautions))

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> Self:
        """Read the summary from the `attrs` of a result."""
        if "run_summary" not in attrs:
            return cls.from_entries(_migrate_version_1(attrs["account"]))
        fields = dict(attrs["run_summary"])
        exclusions = tuple(Exclusion(**exclusion) for exclusion in fields.pop("exclusions"))
        cautions = tuple(fields.pop("cautions"))
        return cls(**fields, exclusions=exclusions, cautions=cautions)

    def to_json(self) -> dict[str, Any]:
        """Return plain values, which pandas and xarray can store with a result."""
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        exclusions = [exclusion._asdict() for exclusion in self.exclusions]
        return fields | {"exclusions": exclusions, "cautions": list(self.cautions)}


class Account(dict[str, SummaryValue]):
    """Summary entries as text for people, returned by functions that write their result."""

    run_summary: RunSummary

    @classmethod
    def from_entries(cls, entries: Mapping[Any, SummaryValue]) -> Self:
        """Render `entries`, and keep their typed form in `run_summary`."""
        account = cls({str(key): value for key, value in entries.items()})
        account.run_summary = RunSummary.from_entries(entries)
        return account

    def to_attrs(self) -> dict[str, Any]:
        """Return the two entries of a result's `attrs` that describe its run."""
        return {"account": dict(self), "run_summary": self.run_summary.to_json()}


def build_attrs(
    kind: str, entries: Mapping[Any, SummaryValue], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `attrs` of a result."""
    return {"kind": kind, **Account.from_entries(entries).to_attrs(), "settings": dict(settings)}


def add_dropped(entries: SummaryEntries, subject: str, reason: str, count: int) -> SummaryEntries:
    """Return `entries` with `count` more of `subject` dropped for `reason`."""
    key = Dropped(subject, reason)
    return entries | {key: int(entries.get(key, 0)) + int(count)} if count else entries


def add_scope(key: SummaryKey, scope: str) -> SummaryKey:
    """Prefix the label of `key`, for an entry that concerns only part of a run."""
    if isinstance(key, Dropped | Caution):
        return replace(key, scope=scope + key.scope)
    return f"{scope}{key}"


def _migrate_version_1(account: Mapping[str, SummaryValue]) -> SummaryEntries:
    """Recover the typed keys of a result of format version 1, which stored only its account."""
    # The labels of that version. They must not follow a change of `Metric`.
    metrics = {
        "samples used": Metric.SAMPLE_COUNT,
        "variants used": Metric.VARIANT_COUNT,
        "variants in a region": Metric.REGION_VARIANT_COUNT,
        "regions tested": Metric.REGION_COUNT,
        "PCs": Metric.PC_COUNT,
        "groups": Metric.GROUP_COUNT,
        "pseudo-heritability": Metric.HERITABILITY,
        "causal gene": Metric.CAUSAL_GENE,
        "advice": Metric.ADVICE,
    }
    entries: SummaryEntries = {}
    for label, value in account.items():
        prefix, separator, reason = label.partition(" dropped: ")
        if separator:
            subject = prefix.rpartition(" ")[2]
            entries[Dropped(subject, reason, prefix.removesuffix(subject))] = value
        elif label.endswith("regions not tested"):
            entries[Dropped("regions", NOT_TESTED, label.removesuffix("regions not tested"))] = (
                value
            )
        elif " flagged (" in label:
            entries[Caution(label)] = value
        else:
            entries[metrics.get(label, label)] = value
    return entries
