import re
import shlex

import pytest
import typer

from relume.cli.main import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("command", ["", *COMMANDS, "cache prune"])
def test_help_has_plain_flags_and_examples_that_parse(relume_command, monkeypatch, command):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    shown = relume_command(*command.split(), "--help").out
    assert "--help" in shown and not re.search(r"<[a-z][\w\[\] ]*>|--[\w-]+…|\[\[", shown)
    examples = re.findall(r"^ relume (.*)", shown, re.MULTILINE)
    assert examples or command in ("models", "cache", "cache prune")
    for name, *arguments in map(shlex.split, examples):
        COMMANDS[name].make_context(name, arguments)
