import pytest

from popstrat_dask.cluster.settings_files import KINDS, list_builtin_files, read_cluster
from popstrat_dask.exceptions import InputError, redact_credentials

SLURM = "kind: slurm\ncores: 4\nmemory: 8GB\nwalltime: 4:00:00\n"


def test_every_launchable_kind_has_valid_builtin_file():
    assert set(list_builtin_files()) == set(KINDS) - {"scheduler"}
    for name in list_builtin_files():
        assert isinstance(read_cluster(name), KINDS[name])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_with_crlf_and_any_encoding_is_parsed(tmp_path, encoding):
    path = tmp_path / "my cluster.yml"
    path.write_text(SLURM + "account: 0123\nqueue:\ntls: no\n", encoding, newline="\r\n")
    settings = read_cluster(path)
    assert (settings.walltime, settings.account, settings.queue) == (
        "4:00:00",
        "0123",
        None,
    )
    assert (settings.memory, settings.tls) == (8 * 10**9, False)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:8786", "localhost:8786", "tls://[::1]:1"])
def test_scheduler_address_is_accepted(address):
    assert read_cluster(address).address == address


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must have a line `kind:`"),
        ("kind: slrum", "Did you mean 'slurm'"),
        ("kind: slurm", "cores: Field required"),
        (SLURM + "max_job: 3", "Did you mean 'max_jobs'"),
        (SLURM + "min_jobs: 11", r"min_jobs \(11\) must not exceed max_jobs \(10\)"),
        (SLURM + "max_jobs: 1000000", "less than or equal to 10000"),
        (SLURM + "threads_per_worker: 3", "multiple of threads_per_worker"),
        (SLURM.replace("8GB", "8"), "with its unit"),
        (SLURM.replace("8GB", "1GB"), "memory is for a whole job"),
        (SLURM.replace("slurm", "lsf"), "hours:minutes"),
        (SLURM + 'queue: "a\\nrm hunter2"', "queue: expected one word"),
        (SLURM + "account: $(hunter2)", "account: expected one word"),
        (SLURM + 'directives: ["-p a\\nhunter2"]', "directives: 0: expected one line"),
        (SLURM + "setup: export KEY=hunter2", "setup: Input should be a valid list"),
        (SLURM + "setup: [export KEY=hunter2", "not valid YAML at line 5"),
        ("kind: gateway\naddress: http://me:hunter2@localhost", "without a login"),
        ("kind: scheduler\naddress: tcp://me:hunter2@localhost:1", "HOST:PORT"),
        ("kind: scheduler\naddress: tls://localhost:1\ntls: {ca: absent}", "tls: ca: Path does"),
    ],
)
def test_errors_name_setting_and_omit_secrets(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message) as caught:
        read_cluster(tmp_path / "c.yaml")
    assert "hunter2" not in str(caught.value)


def test_unknown_name_lists_builtin_files():
    with pytest.raises(InputError, match=r"'slurm\.yml' is not a file.*'slurm'"):
        read_cluster("slurm.yml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at ftp://me:pw@host/a.vcf.", "at ftp://***@host/a.vcf."),
        ("s3://KEY:se/cr+et@bucket/a", "s3://***@bucket/a"),
        ("https://me@work:p@ss@host/a", "https://***@host/a"),
        ("https://token@host/a", "https://***@host/a"),
        ("'https://host/a?X-Sig=abc&b=1': no", "'https://host/a?***': no"),
        ("s3://bucket/me@work/chr?.vcf", None),
        ("http://host:80/a@b and me@work", None),
    ],
)
def test_credentials_in_urls_are_redacted(text, expected):
    assert redact_credentials(text) == str(InputError(text)) == (expected or text)
