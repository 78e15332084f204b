import base64
import io

import numpy as np
import openai
import pytest
from PIL import Image

import relume
from tests.support.server import serving
from tests.support.tiny_vlms import tiny_vlm


def png(seed):
    pixels, file = np.random.default_rng(seed).integers(0, 256, (40, 60, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.encodebytes(data).decode()  # in lines, as the `base64` command writes


def about(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vlm("idefics3").save(tmp_path_factory.mktemp("vlm") / "model")


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as running:
        yield running


def test_a_picture_gets_the_librarys_answer(server, model):
    texts = [server.chat(about(data_url(png(seed))), temperature=0, max_tokens=12) for seed in (0, 1, 0)]
    with relume.VLMPipeline(model, threads=1) as pipeline:
        expected = [
            pipeline.generate("What is this?", images=[png(seed)], max_new_tokens=12).texts[0] for seed in (0, 1, 0)
        ]
    assert [each.choices[0].message.content for each in texts] == expected
    assert expected[0] != expected[1]
    assert texts[2].usage.prompt_tokens_details.cached_tokens == texts[2].usage.prompt_tokens - 1


def test_a_picture_beside_tools_that_the_template_does_not_know(server):
    tools = [{"type": "function", "function": {"name": "look"}}]
    answer = server.chat(about(data_url(png(0))), tools=tools, tool_choice=tools[0])
    assert answer.choices[0].message.tool_calls[0].function.name == "look"


def test_only_data_urls_are_read(server, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(png(0))
    for url in (str(path), path.as_uri(), server.url + "/health", "data:image/png,raw"):
        with pytest.raises(openai.BadRequestError, match="opens no file and no address"):
            server.chat(about(url))
    for url, words in ((data_url(png(0)) + "é", "base64"), (data_url(bytes(path)), "not a picture")):
        with pytest.raises(openai.BadRequestError, match=words):
            server.chat(about(url))


def test_a_picture_in_a_tools_result_is_seen(server):
    call = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": [call]}]
    results = [about(data_url(png(seed)))[0] | {"role": "tool", "tool_call_id": "call_1"} for seed in (0, 1, 0)]
    answers = [server.chat([*chat, result], temperature=0, max_tokens=1, logprobs=True) for result in results]
    first, other, again = (answer.choices[0].logprobs.content[0].logprob for answer in answers)
    assert first == again != other
