import pytest

from scorefilt_jax import cli


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run ``scorefilt`` in an empty folder; returns the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        return cli.main(line.split()), *capsys.readouterr()

    return run
