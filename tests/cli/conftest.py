from types import SimpleNamespace

import pytest

from greenroom.cli import main


@pytest.fixture
def greenroom(tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path`, and returns its status and output."""
    monkeypatch.chdir(tmp_path)

    def greenroom(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=end.value.code, out=out, err=err)

    return greenroom
