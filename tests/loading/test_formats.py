from typing import get_args

import pytest

from relume.formats.checkpoint import Kind
from relume.loading import generation_defaults
from relume.models import families, multimodal
from relume.models.towers import families as tower_families
from relume.sources import folder, source
from relume.text import spec

TABLES = [source.FORMATS, folder.FINDERS, spec.READERS, generation_defaults.READERS]
TABLES += [families.PLANNERS, tower_families.PLANNERS, multimodal.TOWER_PREFIXES]


@pytest.mark.parametrize("table", TABLES)
def test_every_format_is_in_every_table(table):
    assert table.keys() == set(get_args(Kind))
