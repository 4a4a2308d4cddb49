"""A VCF's fields other than GT: those that filter calls, and those kept on request."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.genotypes.importers import source, vcz
from popstrat_dask.genotypes.importers.source import CallFilter
from popstrat_dask.typing import Bools

BCF_MISSING = np.iinfo(np.int32).min
BCF_END = BCF_MISSING + 1  # pads a vector
NUMERIC_DTYPES = {"Integer": np.dtype("i4"), "Float": np.dtype("f4")}
DTYPES: dict[str, Mapping[str, np.dtype]] = {
    "FORMAT": NUMERIC_DTYPES,
    "INFO": NUMERIC_DTYPES
    | {"Flag": np.dtype(bool), "String": np.dtype("O"), "Character": np.dtype("O")},
}


class Field(NamedTuple):
    """An INFO or FORMAT field to keep."""

    category: str
    tag: str
    dtype: np.dtype
    number: str  # of values, as declared in the header

    @property
    def array_name(self) -> str:
        if (self.category, self.tag) == ("INFO", "PR") and self.dtype != bool:
            return "variant_INFO_PR"  # variant_PR is reserved for PLINK 2's flag
        return ("call_" if self.category == "FORMAT" else "variant_") + self.tag

    def read_values(self, records: list[Any], sample_count: int) -> NDArray:
        """Return (records, values) for INFO, and (records, samples, values) for FORMAT."""
        missing_value = source.get_missing_value(self.dtype)
        if self.category == "INFO":
            rows = [_parse_info_value(record.INFO.get(self.tag), self.dtype) for record in records]
        else:
            missing_row = np.full((sample_count, 1), missing_value, self.dtype)
            rows = [record.format(self.tag) for record in records]
            rows = [missing_row if row is None else row for row in rows]
        values = source.stack_padded(rows, source.get_fill_value(self.dtype))
        if self.dtype.kind == "i":  # BCF and VCF Zarr share their codes for floats only
            values[values == BCF_MISSING] = source.MISSING
            values[values == BCF_END] = source.FILL
        return values


def _parse_info_value(value: Any, dtype: np.dtype) -> NDArray:
    if isinstance(value, str):
        value = tuple(value.split(","))
    items = value if isinstance(value, tuple) else (value,)
    return np.array(
        [source.get_missing_value(dtype) if item is None else item for item in items], dtype
    )


def get_header_lines(vcf: Any, category: str) -> dict[str, dict[str, str]]:
    """Return a header's INFO, FORMAT or FILTER lines by their IDs."""
    lines = (line.info() for line in vcf.header_iter() if line.type == category)
    return {line["ID"]: line for line in lines}


def resolve_fields(name: str, vcf: Any, requested: Sequence[str]) -> list[Field]:
    """Look up fields such as "FORMAT/DP" in the header of the file `name`."""
    if not requested:
        return []
    available = {
        f"{category}/{tag}": Field(category, tag, types[line["Type"]], line.get("Number", "."))
        for category, types in DTYPES.items()
        for tag, line in get_header_lines(vcf, category).items()
        if line.get("Type") in types and re.fullmatch(r"\w[\w.-]*", tag)
    }
    standard_names = vcz.get_standard_arrays(1, 1).keys() - {vcz.PROVISIONAL_REF}
    available = {
        key: field for key, field in available.items() if field.array_name not in standard_names
    }
    fields = [available[require_choice(f"field of {name}:", key, available)] for key in requested]
    return [field for field in fields if field.array_name != vcz.PROVISIONAL_REF]  # always stored


def is_numeric_format(vcf: Any, tag: str) -> bool:
    """Test whether the header declares FORMAT/`tag` as Integer or Float."""
    return get_header_lines(vcf, "FORMAT").get(tag, {}).get("Type") in NUMERIC_DTYPES


def validate_call_filters(name: str, vcf: Any, call_filters: Sequence[CallFilter]) -> None:
    """Raise if a filter's field is undeclared, since the filter would keep every call."""
    for tag in (call_filter.tag for call_filter in call_filters):
        if not is_numeric_format(vcf, tag):
            lines = get_header_lines(vcf, "FORMAT")
            raise InputError(
                f"Calls cannot be filtered by {tag}: the header of {name} declares no numeric "
                f"FORMAT field {tag}. It has {', '.join(lines) or 'none'}."
            )


def find_filtered_calls(records: list[Any], sample_count: int, call_filter: CallFilter) -> Bools:
    """Flag the calls that `call_filter` rejects. A call that lacks the field is not flagged."""
    is_below = np.zeros((len(records), sample_count), bool)
    with np.errstate(invalid="ignore"):  # a missing float is a signalling NaN
        for row, record in zip(is_below, records, strict=True):
            if (values := record.format(call_filter.tag)) is not None:
                row[:] = (values[:, 0] > BCF_END) & (values[:, 0] < call_filter.min_value)
    return is_below


def find_failed_calls(records: list[Any], sample_count: int) -> Bools:
    """Flag the (records, samples) calls whose FORMAT/FT is neither PASS nor missing."""
    failed = np.zeros((len(records), sample_count), bool)
    for row, record in zip(failed, records, strict=True):
        if "FT" in record.FORMAT:
            values = _read_ft(record)
            row[:] = (values != "PASS") & (values != ".") & (values != "")
    return failed


def _read_ft(record: Any) -> NDArray:
    try:
        return record.format("FT", "String")
    except UnicodeDecodeError:  # cyvcf2 decodes FORMAT values as ASCII, but whole lines as UTF-8
        calls = str(record).rstrip("\n").split("\t")[9:]
        index = record.FORMAT.index("FT")
        return np.array([call.split(":")[index] for call in calls])
