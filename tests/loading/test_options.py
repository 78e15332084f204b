import pytest

from relume.loading.options import LoadOptions, format_size
from relume.types.errors import ConfigError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", None),
        ("threads", 0),
        ("threads", True),
        ("threads", "2"),
        ("max_context", -1),
        ("max_context", 1.5),
        ("cache_dir", 5),
        ("cache_dir", "a\0b"),
        ("quantize", "q4_k_m"),
        ("quantize", True),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        LoadOptions(**{name: value})


@pytest.mark.parametrize(
    ("limit", "size"),
    [
        (None, 50 * 10**9),
        (0, 0),
        (123, 123),
        (2e9, 2 * 10**9),
        ("20GB", 20 * 10**9),
        ("1.5 g", 15 * 10**8),
        ("2MiB", 2 << 20),
    ],
)
def test_cache_limits(limit, size):
    assert LoadOptions(cache_limit=limit).cache_limit_bytes == size


@pytest.mark.parametrize("limit", [-1, "", "lots", "1,5GB", "5 PB", True])
def test_a_bad_cache_limit_is_refused(limit):
    with pytest.raises(ConfigError, match="such as 20GB"):
        LoadOptions(cache_limit=limit)


def test_quantize_may_be_spelt_as_file_names_spell_it():
    assert LoadOptions(quantize="Q4_0") == LoadOptions(quantize="q4_0")


def test_sizes_for_people():
    assert [format_size(size) for size in (0, 1500, 229_100_000, 5 * 10**10)] == [
        "0 B",
        "1.5 kB",
        "229.1 MB",
        "50.0 GB",
    ]
