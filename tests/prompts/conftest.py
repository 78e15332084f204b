import pytest

from relume.prompts.prompter import Prompter
from tests.support.server import make_tokenizer


@pytest.fixture
def prompter_for(tmp_path):
    return lambda template, **options: Prompter(make_tokenizer(tmp_path, template), None, **options)
