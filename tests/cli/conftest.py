import io
import logging
from types import SimpleNamespace

import pytest

from relume.cli.main import main


@pytest.fixture
def relume_command(capsys, monkeypatch):
    """Runs the command in this process."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    logger = logging.getLogger("relume")
    monkeypatch.setattr(logger, "handlers", [])
    yield run
    logger.setLevel(logging.NOTSET)
