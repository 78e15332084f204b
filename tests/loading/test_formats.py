from typing import get_args

import pytest

from relume.formats.checkpoint import Kind
from relume.loading import generation_defaults
from relume.sources import folder, source
from relume.text import spec


@pytest.mark.parametrize("table", [source.FORMATS, folder.FINDERS, spec.READERS, generation_defaults.READERS])
def test_every_format_is_in_every_table(table):
    assert table.keys() == set(get_args(Kind))
