import pytest
from runs.toy import run_toy

from greenroom.cli import main


@pytest.fixture(scope="session")
def toy_run(llama, tmp_path_factory):
    """A finished run with a window and a warm-up of 2 steps. Tests must not change it."""
    return run_toy(llama, tmp_path_factory.mktemp("reported"))


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs `greenroom report` in `tmp_path`, and returns the path of report.html there."""
    monkeypatch.chdir(tmp_path)

    def report(*runs, out="report.html", status=0):
        with pytest.raises(SystemExit) as end:
            main(["report", *map(str, runs), *(["--out", out] if out else [])])
        assert end.value.code == status
        return tmp_path / (out or "report.html")

    return report
