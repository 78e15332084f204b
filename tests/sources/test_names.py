"""What names and addresses mean, and which file of a repository's listing they choose."""

import pytest

from relume.sources.folder import Folder, choose_model, choose_tower
from relume.sources.hub_name import parse_hub_name
from relume.types.errors import ModelError

SITE = "https://huggingface.co/o/n"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("o/n.5-GGUF:UD-Q4_K_XL", "o/n.5-GGUF:UD-Q4_K_XL"),
        ("o/n@main", "o/n"),
        ("o/n:Q8_0@v2", "o/n@v2:Q8_0"),
        ("o/n@refs/pr/3:a/b@c.gguf", "o/n@refs/pr/3:a/b@c.gguf"),
        ("hf.co/o/n:Q8_0", "o/n:Q8_0"),
        ("hf.co/o/n:latest", "o/n"),
        ("hf://o/n", "o/n"),
        ("hf://o/n/Q8_0/m.gguf", "o/n:Q8_0/m.gguf"),
        ("hf://o/n@v2/m.gguf", "o/n@v2:m.gguf"),
        ("hf://o/n@refs/pr/3", "o/n@refs/pr/3"),
        ("hf://o/n@refs/pr/3/small-1.5", "o/n@refs/pr/3:small-1.5/"),
        ("hf://o/n@v2:a/m.gguf", "o/n@v2:a/m.gguf"),
        ("hf.co/o/n:small/", "o/n:small/"),
        (f"{SITE}.git", "o/n"),
        ("HuggingFace.co/o/n/", "o/n"),
        (f" {SITE}\r\n", "o/n"),
        ("http://www.huggingface.co/o/n?local-app=ollama#usage", "o/n"),
        (f"{SITE}?show_file_info=Q8_0%2Fm.gguf", "o/n:Q8_0/m.gguf"),
        (f"{SITE}/tree/main", "o/n"),
        (f"{SITE}/tree/v2/UD-Q4_K_XL", "o/n@v2:UD-Q4_K_XL/"),
        (f"{SITE}/tree/refs%2Fpr%2F3", "o/n@refs/pr/3"),
        (f"{SITE}/blob/refs/pr/3/m.gguf", "o/n@refs/pr/3:m.gguf"),
        (f"{SITE}/blob/main/README.md#L3", "o/n"),
        (f"{SITE}/raw/main/small/config.json", "o/n:small/"),
        (f"{SITE}/resolve/main/my%20m%2B.gguf?download=true", "o/n:my m+.gguf"),
        (f"{SITE}/commit/0123abc", "o/n@0123abc"),
        (f"{SITE}/discussions/4", "o/n"),
        *((path, "None") for path in ("models/m.gguf", "a/b/c", "./o/n", "https://huggingface.com/o/n", "hf.com")),
    ],
)
def test_names_and_addresses(text, name):
    assert str(parse_hub_name(text)) == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("https://huggingface.co", "not the address of a model"),
        ("https://huggingface.co/owner", "not the address of a model"),
        ("https://huggingface.co/datasets/o/n", "not the address of a model"),
        ("hf.co/spaces/o", "not the address of a model"),
        ("hf://datasets/o/n", "not the address of a model"),
        (f"{SITE}/blob/main/m.Q6_K.gguf.part1of2", "piece of a GGUF"),
        ("o/n@", "not a revision"),
        ("o/n@../other", "not a revision"),
    ],
)
def test_wrong_names(text, message):
    with pytest.raises(ModelError, match=message):
        parse_hub_name(text)


def listing(names):
    return Folder("the repository", {f"{name}.gguf" for name in names.split()}, fetch=None)


DRAFTERS = "dflash-m-Q8_0 dspark-m-Q8_0 eagle3-m-Q8_0 mtp-m-Q8_0 MTP/m-Q8_0-MTP MTP/m-Q8_0 m-DFlash-Q8_0 m.Q8_0.mtp"


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        (f"m-Q8_0 mmproj-m-Q8_0 {DRAFTERS}", "Q8_0", "m-Q8_0"),
        (f"m-Q4_0 m-imatrix imatrix_unsloth {DRAFTERS}", None, "m-Q4_0"),
        ("m-MTP-Q8_0 m-MTP-Q4_0 dflash-m-Q8_0", "Q8_0", "m-MTP-Q8_0"),
        ("m-Q8_0 m-MTP-Q8_0", "MTP-Q8_0", "m-MTP-Q8_0"),
        ("m-Q4_0 m-MTP-Q8_0", "Q8_0", "m-MTP-Q8_0"),
        (f"m-Q8_0 {DRAFTERS}", "eagle3", "eagle3-m-Q8_0"),
        ("dflash-m-Q8_0 dflash-m-F16", "Q8_0", "dflash-m-Q8_0"),
        ("m-2.5-q8_0 m-2.5-q8_0-00001-of-00002 m-2.5-q8_0-00002-of-00002", "Q8_0", "m-2.5-q8_0"),
        ("m.Q8_0 Q8_0/m.Q8_0-split-00001-of-00002 Q8_0/m.Q8_0-split-00002-of-00002", None, "m.Q8_0"),
        ("m-Q4_K_M m-UD-Q4_K_M m.i1-Q4_K_M", "Q4_K_M", "m-Q4_K_M"),
        ("m-Q4_K_M m-UD-Q4_K_M", "ud-q4_k_m", "m-UD-Q4_K_M"),
        ("m-Q4_K_M m-Q4_K_M-hip-optimized", "Q4_K_M", "m-Q4_K_M"),
        ("m-Q4_K_M m-Q4_K_M-hip-optimized", "Q4_K_M-hip", "m-Q4_K_M-hip-optimized"),
        ("m-Q4_K_M m-UD-Q4_K_XL", "Q4_K_XL", "m-UD-Q4_K_XL"),
        ("m-F16 m-BF16 m-F16-Q4_0 mmproj-F16", "F16", "m-F16"),
        ("m-Q4_0 m-Q4_0_4_4 m-IQ4_XS-imatrix", "Q4_0", "m-Q4_0"),
        ("m-Q4_0 m-IQ4_XS-imatrix", "IQ4_XS", "m-IQ4_XS-imatrix"),
        ("m-F16 mmproj-F32 mmproj-BF16 mmproj-F16", "mmproj", "mmproj-F16"),
        ("m-F16 mmproj-F32 mmproj-BF16 mmproj-F16", "mmproj-F32", "mmproj-F32"),
    ],
)
def test_a_tag_chooses_one_file(names, tag, chosen):
    assert choose_model(listing(names), tag).names == {"weights.0": f"{chosen}.gguf"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (f"m-Q4_0 {DRAFTERS}", "no GGUF file for 'Q8_0' but .* drafters .*MTP/m-Q8_0.*; choose one of 'm-Q4_0.gguf'$"),
        ("m-Q8_0 m-instruct-Q8_0", "several"),
        ("v1/m-Q8_0 v2/m-Q8_0", "several"),
        ("m-1.5B-Q8_0 m-5.1B-Q8_0", "several"),
    ],
)
def test_a_tag_never_guesses_at_another_model(names, message):
    with pytest.raises(ModelError, match=message):
        choose_model(listing(names), "Q8_0")


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("Q8_0/m-Q8_0 mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("m.Q8_0 m.mmproj-Q8_0 m.mmproj-f32", "m.mmproj-f32"),
        ("m-7B-Q8_0 m-2B-Q8_0 mmproj-m-2B-f16 mmproj-m-7B-bf16", "mmproj-m-7B-bf16"),
        ("m-chat-Q8_0 m-Q8_0 mmproj-m-f16 mmproj-m-chat-f32", "mmproj-m-chat-f32"),
        ("4B/m-Q8_0 12B/m-Q8_0 12B/mmproj-F16 4B/mmproj-F32", "4B/mmproj-F32"),
        ("ggml-model-q4_k mmproj-model-f16", "mmproj-model-f16"),
        ("tuned-Q8_0 mmproj_base_f16 mmproj_base_f32", "mmproj_base_f16"),
    ],
)
def test_the_first_models_tower(names, chosen):
    assert choose_tower(listing(names), f"{names.split()[0]}.gguf").names == {"weights.0": f"{chosen}.gguf"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("m-Q8_0", "has none"),
        ("m-7B-Q8_0 m-2B-Q8_0 mmproj-m-2B-f16", "only those of other models"),
        ("m-Q8_0 mmproj-a-f16 mmproj-b-f16", "several that may be of other models"),
    ],
)
def test_no_tower_is_guessed(names, message):
    with pytest.raises(ModelError, match=message):
        choose_tower(listing(names), f"{names.split()[0]}.gguf")
