"""`popstrat import`."""

from typing import Any

import click

from popstrat_dask.cli.options import (
    CommandResult,
    out_option,
    register_command,
)


@register_command(
    "import",
    example="popstrat import chr*.vcf.gz --min-gq 20 --out cohort.vcz\n"
    "popstrat import cohort.bed --out s3://bucket/cohort.vcz",
)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@out_option("STORE", "The store to write: a path, or a URL such as s3://bucket/cohort.vcz.")
@click.option("--overwrite", is_flag=True, help="Replace a store once the new one is complete.")
@click.option("--min-gq", type=float, help="Make calls of a lower genotype quality missing.")
@click.option("--min-dp", type=float, help="Make calls of a lower depth missing.")
@click.option("--fields", metavar="LIST", help="More VCF fields to keep, as INFO/AF,FORMAT/DP.")
@click.option("--sex", metavar="FILE", help="Table of sample IDs and sex, or a .fam or .psam.")
@click.option("--chunk-size", type=int, help="Sites in a chunk [default: by the cohort's shape].")
def run_import(
    files: tuple[str, ...], out: str, fields: str | None, **options: Any
) -> CommandResult:
    """Convert VCF, BCF, PLINK or tree sequence files to a store.

    The files hold the same samples and come in any order. If an import is stopped, the same
    command resumes it.
    """
    from popstrat_dask.genotypes.importers.convert import import_genotypes
    from popstrat_dask.results.run_summary import Account

    field_names = [field.strip() for field in fields.split(",")] if fields else []
    return Account.from_entries(
        import_genotypes(files, out, fields=field_names, **options).store.account
    )
