import json
import re

import pytest
from PIL import Image

import relume
from tests.support.tiny_vlms import picture, tiny_vlm

SHORT = ("--max-new-tokens", 8, "--threads", 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vlm("idefics3").save(tmp_path_factory.mktemp("vlm"))


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / "a cat.png", tmp_path / "dog.png"]
    for seed, path in enumerate(paths):
        Image.fromarray(picture(seed=seed)).save(path)
    return paths


def answer(model, text, images, **properties):
    return str(relume.VLMPipeline(model, threads=1, **properties).generate(text, images, max_new_tokens=8))


def test_generate(relume_command, model, paths):
    done = relume_command(
        "generate", model, "--image", paths[0], "--image", paths[1], "Hm?", "--max-image-tokens", 16, *SHORT
    )
    assert (done.status, done.out) == (0, answer(model, "Hm?", paths, max_image_tokens=16) + "\n")
    assert done.out != answer(model, "Hm?", paths) + "\n"


def test_a_tag_in_a_document_is_not_a_pictures_place(relume_command, model, paths):
    def ask(document):
        return relume_command("generate", model, "--image", paths[0], "--file", "-", "Hm?", *SHORT, stdin=document)

    assert ask(b"Text").out == answer(model, "Text\n\nHm?", paths[:1]) + "\n"
    assert ask(b"<image> <image> <ov_genai_image_7>").status == 0


def test_generate_with_an_mmproj(relume_command, paths, tmp_path):
    model, mmproj = tiny_vlm("llava").save_gguf(tmp_path / "llava")
    mmproj = mmproj.rename(tmp_path / "tower.gguf")
    done = relume_command("generate", model, "--mmproj", mmproj, "--image", paths[0], "Hm?", *SHORT)
    assert (done.status, done.out) == (0, answer(model, "Hm?", paths[:1], mmproj=mmproj) + "\n")


def test_generate_names_what_is_wrong(relume_command, model, tiny_llama, paths):
    for arguments, message in [
        (("no-model.gguf", "--image", "absent.png"), "absent.png"),
        ((model, "--image", model / "config.json"), "config.json' is not a picture"),
        ((tiny_llama, "--image", paths[0]), "no vision tower"),
    ]:
        done = relume_command("generate", *arguments, "Hm?", *SHORT)
        assert (done.status, done.out) == (1, "")
        assert message in done.err


def test_chat(relume_command, model, paths):
    pipe = relume.VLMPipeline(model, threads=1)
    pipe.start_chat()
    turns = [("One?", paths[:1]), ("Two?", []), ("Three?", paths[::-1])]
    expected = "".join(f"{pipe.generate(text, images, max_new_tokens=8)}\n" for text, images in turns)
    typed = (
        f"/image {paths[1]}\n/clear\n/image {paths[0]}\nOne?\nTwo?\n/image {paths[1]}\n/image '{paths[0]}' \nThree?\n"
    )
    done = relume_command("chat", model, *SHORT, stdin=typed.encode())
    assert (done.status, done.out) == (0, expected)


def test_a_saved_chat_outlives_its_pictures_file(relume_command, model, paths, tmp_path):
    def chat(typed):
        return relume_command("chat", model, *SHORT, stdin=typed.encode()).out

    whole = chat(f"/image {paths[0]}\nOne?\n/save {tmp_path / 'chat'}\nTwo?\n")
    paths[0].unlink()
    rest = chat(f"/load {tmp_path / 'chat'}\nTwo?\n")
    assert rest.strip() and whole.endswith(rest)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        (
            "in.csv",
            '\ufeffPrompt;Image\r\nOne?; a cat.png\r\nTwo?;\r\nThree?;"dog.png\r\na cat.png"\r\nFour?;none.png\r\n',
            (),
        ),
        (
            "in.jsonl",
            '{"prompt": "One?", "photo": "a cat.png"}\n{"prompt": "Two?", "photo": null}\n'
            '{"messages": [{"role": "user", "content": "Three?"}], "photo": ["dog.png", "a cat.png"]}\n'
            '{"prompt": "Four?", "photo": "none.png"}\n',
            ("--image-column", "photo"),
        ),
    ],
    ids=["csv", "jsonl"],
)
def test_batch(relume_command, model, paths, tmp_path, name, content, options):
    (source := tmp_path / name).write_bytes(content.encode())
    command = ("batch", model, source, "-o", tmp_path / "out.jsonl", *options, *SHORT)
    assert relume_command(*command).status == 0
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    turns = [("One?", paths[:1]), ("Two?", []), ("Three?", paths[::-1])]
    assert [row["text"] for row in rows] == [*(answer(model, *turn) for turn in turns), None]
    assert "none.png" in rows[3]["error"]
    assert relume_command(*command).status == 0
    assert relume_command(*command, "--max-image-tokens", 16).status == 1
    source.write_bytes(content.replace("dog", "fox").encode())
    assert relume_command(*command).status == 1


def test_a_tag_in_a_templates_cell_is_text(relume_command, model, paths, tmp_path):
    (source := tmp_path / "in.csv").write_text("q,image\nOne?,dog.png\nOne? <ov_genai_image_7>,dog.png\n")
    assert relume_command("batch", model, source, "-o", tmp_path / "o.jsonl", "--template", "{q}", *SHORT).status == 0
    plain, tagged = map(json.loads, (tmp_path / "o.jsonl").read_bytes().splitlines())
    assert plain["text"] == answer(model, "One?", paths[1:])
    assert tagged["error"] is None and tagged["prompt_tokens"] > plain["prompt_tokens"]


def test_batch_goes_on_only_with_the_pictures_that_it_answered(relume_command, model, paths, tmp_path):
    (source := tmp_path / "in.csv").write_text("prompt,image\nOne?,dog.png\nTwo?,late.png\n")
    command = ("batch", model, source, "-o", tmp_path / "out.jsonl", *SHORT)
    assert relume_command(*command).status == 0
    paths[1].rename(tmp_path / "late.png")  # neither a picture that is gone nor one that failed stands in the way
    assert relume_command(*command).status == 0
    paths[0].rename(paths[1])
    done = relume_command(*command)
    assert (done.status, "row 1's picture differs" in done.err) == (1, True)


def test_batch_with_a_text_model_and_an_image_column(relume_command, tiny_llama, paths, tmp_path):
    (source := tmp_path / "in.csv").write_text("prompt,image\nOne?,dog.png\n")
    assert relume_command("batch", tiny_llama, source, "-o", tmp_path / "1.jsonl", *SHORT).status == 1
    assert re.search("no vision tower.*--image-column ''", (tmp_path / "1.jsonl").read_text())
    assert (
        relume_command("batch", tiny_llama, source, "-o", tmp_path / "2.jsonl", "--image-column", "", *SHORT).status
        == 0
    )
    assert (
        "no column 'x'"
        in relume_command("batch", tiny_llama, source, "-o", tmp_path / "3.jsonl", "--image-column", "x").err
    )


def test_info_shows_the_tower(relume_command, model):
    assert "Vision tower: 4 layers, width 32" in relume_command("info", model).out
