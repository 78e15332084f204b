import gc
import io
import weakref

import numpy as np
import pytest
from PIL import Image

import relume
from relume import ChatHistory, GenerationConfig, InputError, StreamingStatus
from tests.support.accelerators import in_any_batch
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, VOCAB_SIZE
from tests.support.tiny_vlms import picture, tiny_vlm
from tests.support.vlm_reference import question

A, B = picture(seed=1), picture(seed=2)
CONFIG = GenerationConfig(max_new_tokens=6, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vlm("idefics3").save(tmp_path_factory.mktemp("vlm"))


@pytest.fixture
def pipe(folder):
    with relume.VLMPipeline(folder, "CPU", threads=1, generation_config=CONFIG) as pipeline:
        yield pipeline


@pytest.fixture
def batching(folder):
    with relume.ContinuousBatchingPipeline(folder, threads=1, generation_config=CONFIG) as pipeline:
        yield pipeline


def said(result):
    """The score tells two prompts apart even where their texts agree."""
    return result.texts, in_any_batch(result.scores)


def user(content):
    return {"role": "user", "content": content}


def answer(result):
    return {"role": "assistant", "content": result.texts[0]}


def test_call_forms(pipe):
    expected = pipe.generate("Hm?", images=[A])
    assert isinstance(expected, relume.VLMDecodedResults)
    forms = [
        pipe("Hm?", [A], CONFIG),
        pipe("Hm?", [A], [], CONFIG, None),
        pipe("Hm?", relume.Tensor(A[None]), CONFIG),
        pipe("Hm?", A, generation_config=CONFIG),
        pipe("Hm?", CONFIG, image=A),
        pipe(prompt="Hm?", images=A, videos=[]),
        pipe(history=ChatHistory([user("Hm?")]), images=[A]),
        pipe([user([{"type": "image"}, {"type": "text", "text": "Hm?"}])], images=[A]),
        pipe([user([{"type": "text", "text": "Hm?"}])], images=[A]),
        pipe([question("Hm?", A)]),
        pipe("<image>Hm?", images=[A]),
        pipe("<ov_genai_image_1>Hm?", images=[B, A]),
    ]
    assert [said(result) for result in forms] == [said(expected)] * len(forms)
    assert said(pipe("Hm?", images=[B])) != said(expected)


def test_without_a_picture_it_is_a_text_pipeline(pipe, folder):
    assert said(pipe("Hm?")) == said(relume.LLMPipeline(folder, threads=1).generate(["Hm?"], CONFIG))


def test_tags_place_pictures(pipe):
    expected = said(pipe("a <image> b <image> c <image>", images=[B, A, B]))
    assert said(pipe("a <ov_genai_image_1> b <ov_genai_image_0> c <ov_genai_image_1>", images=[A, B])) == expected
    assert said(pipe("a <image> b <image> c <image>", images=np.stack([B, A, B]))) == expected
    assert said(pipe("a <image> b <image> c <image>", images=[A, B, B])) != expected


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ("<image>", {}, "one picture for each tag"),
        ("<image>", {"images": [A, B]}, "one picture for each tag"),
        ("<ov_genai_image_1>", {"images": [A]}, "has no picture"),
        ("<ov_genai_image_0><image>", {"images": [A]}, "one kind"),
        ("<ov_genai_video_0>", {}, "video"),
        ("Hm?", {"videos": [A[None]]}, "video"),
        ("Hm?", {"image": A, "images": [B]}, "both image and images"),
        ("Hm?", {"images": [b"text"]}, "not a picture"),
        ("Hm?", {"images": [A] * 19}, "max_image_tokens"),
        ("Hm?", {"imagse": [A]}, "imagse"),
        (["Hm?", "Why?"], {}, "one text or one chat"),
        ([user([{"type": "image"}])], {}, "has no picture"),
        ([user([{"type": "image"}])], {"images": [A, B]}, "1 empty image parts for 2"),
        ([user([{"type": "image_url", "image_url": {"url": "x"}}])], {}, "part must be"),
        ([user([{"type": "video"}])], {}, "video"),
        ([{"role": "system", "content": "Hm?"}], {"images": [A]}, "last user message"),
    ],
)
def test_a_bad_request_fails_alone(pipe, prompt, fields, message):
    with pytest.raises(relume.RelumeError, match=message):
        pipe.generate(prompt, **fields)
    assert pipe.generate("Hm?", images=[A]).perf_metrics.get_num_generated_tokens() == 6


def test_a_picture_in_a_message_is_decoded_like_any_other(pipe):
    Image.fromarray(A).save(file := io.BytesIO(), "PNG")
    assert said(pipe([question("Hm?", file.getbuffer())])) == said(pipe("Hm?", [A]))
    with pytest.raises(InputError, match="truncated"):
        pipe([question("Hm?", Image.open(io.BytesIO(file.getvalue()[:500])))])


def test_text_in_parts_stays_text(batching):
    handle = batching.add_request(
        0, [question("<image><global-img><ov_genai_image_0>", A)], echo=True, max_new_tokens=0
    )
    while batching.has_non_finished_requests():
        batching.step()
    ids = handle.read_all()[0].generated_ids
    assert (ids.count(VOCAB_SIZE), ids.count(VOCAB_SIZE + 2)) == (7 * 16, 1)
    assert "<image><global-img><ov_genai_image_0>" in batching.get_tokenizer().decode(ids)


def test_chat_keeps_pictures_and_counts_them_on(pipe):
    pipe.start_chat()
    first = pipe("<ov_genai_image_0>One?", images=[A, B])
    with pytest.raises(InputError, match=r"earlier turn.*2 to 2"):
        pipe("<ov_genai_image_0>", images=[B])
    pipe("Forget this", images=[B], streamer=lambda text: StreamingStatus.CANCEL)
    second = pipe("<ov_genai_image_2>Two?", images=[B])
    third = pipe("Three?")
    pipe.finish_chat()
    assert third.perf_metrics.get_num_cached_tokens() >= second.perf_metrics.get_num_input_tokens()
    assert said(third) == said(
        pipe([question("One?", A), answer(first), question("Two?", B), answer(second), user("Three?")])
    )


def test_stop_keeps_the_turn_with_its_picture(pipe):
    pipe.start_chat()
    first = pipe("One?", images=[A], streamer=lambda text: StreamingStatus.STOP)
    second = pipe("Two?")
    assert first.perf_metrics.get_num_generated_tokens() < 6
    assert said(second) == said(pipe([question("One?", A), answer(first), user("Two?")]))


def test_a_history_keeps_the_pictures_that_were_passed_beside_it(pipe):
    history = ChatHistory([user("One?")])
    history.append(answer(first := pipe(history, images=[A])))
    history.append(user("<ov_genai_image_1>Two?"))
    assert said(pipe(history, images=[B])) == said(pipe([question("One?", A), answer(first), question("Two?", B)]))
    history.set_messages([user("Another?"), answer(first), user("Two?")])
    assert pipe(history).perf_metrics.get_total_image_slice_count() == 0


def test_streaming(pipe):
    pieces = []
    result = pipe("Hm?", [A], CONFIG, pieces.append)
    assert "".join(pieces) == "".join(pipe.stream("Hm?", images=[A])) == str(result) != ""


def test_structured_output_and_beams(pipe):
    structure = relume.StructuredOutputConfig(regex="cat|dog")
    assert str(pipe("Hm?", [A], structured_output_config=structure, ignore_eos=False)) in ("cat", "dog")
    assert len(pipe("Hm?", [A], num_beams=3, num_return_sequences=2).texts) == 2


def test_a_template_that_knows_only_text_and_no_template(pipe):
    expected = said(pipe("Hm?", [A]))
    raw = "<|im_start|>user\n<image>Hm?<|im_end|>\n<|im_start|>assistant\n"
    assert said(pipe(raw, [A], apply_chat_template=False)) == expected
    pipe.set_chat_template(CHAT_TEMPLATE)
    assert said(pipe("Hm?", [A])) == expected
    pipe.set_chat_template("{{ messages[0].role }}")
    with pytest.raises(InputError, match="drops or repeats a picture"):
        pipe("Hm?", [A])


def test_a_template_that_knows_only_parts_gets_them(tmp_path):
    pipe = relume.VLMPipeline(tiny_vlm("llava").save(tmp_path), threads=1, generation_config=CONFIG)
    assert said(pipe("Hm?")) == said(pipe([question("Hm?")])) != said(pipe(""))
    assert said(pipe("<image>Hm?", [A])) == said(pipe("Hm?", [A]))


def test_metrics(pipe):
    first, second = (pipe(text, [A, picture(9, 90)]).perf_metrics for text in ("Hm?", "Why?"))
    assert first.vlm_raw_metrics.per_image_slice_counts == [7, 4]
    assert first.get_prepare_embeddings_duration().mean > first.get_vision_encoding_duration().mean > 0
    assert second.get_vision_encoding_duration().mean == 0
    assert (first + second).get_total_image_slice_count() == 22


def test_the_progress_bar_changes_no_answer(pipe, folder, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with_bar = relume.VLMPipeline(folder, threads=1, generation_config=CONFIG, progress=True)
    for _ in range(2):
        assert "".join(with_bar.stream("Hm?", [A])) == str(pipe("Hm?", [A]))
    assert "Encoding picture tiles" in capsys.readouterr().err


def test_continuous_batching(pipe, batching):
    prompts, images = ["Hm?", "Why?", "Both?"], [[A], [], [A, B]]
    expected = [pipe(prompt, pictures) for prompt, pictures in zip(prompts, images, strict=True)]
    assert list(map(said, batching.generate(prompts, images, [CONFIG] * 3))) == list(map(said, expected))
    handles = [batching.add_request(index, prompts[index], images[index], CONFIG) for index in range(3)]
    with pytest.raises(InputError, match="not a picture"):
        batching.add_request(3, "Hm?", [b"text"], CONFIG)
    while batching.has_non_finished_requests():
        batching.step()
    scores = [handle.read_all()[0].score for handle in handles]
    assert scores == in_any_batch([result.scores[0] for result in expected])
    assert handles[2].get_vlm_perf_metrics().get_total_image_slice_count() == 14
    with pytest.raises(InputError, match="3 prompts but 1 lists"):
        batching.generate(prompts, images=[[A]])


def test_a_text_model_refuses_pictures(tiny_llama):
    with pytest.raises(relume.ModelError, match="no vision tower"):
        relume.VLMPipeline(tiny_llama)
    with pytest.raises(InputError, match="use VLMPipeline"):
        relume.LLMPipeline(tiny_llama, threads=1).generate("Hm?", images=[A])
    batching = relume.ContinuousBatchingPipeline(tiny_llama, threads=1, generation_config=CONFIG)
    for arguments in (("Hm?", [A]), ([question("Hm?", A)],)):
        with pytest.raises(InputError, match="no vision tower"):
            batching.add_request(0, *arguments)
    assert batching.generate(["Hm?"], [[]], CONFIG)[0].perf_metrics.get_num_generated_tokens() == 6


def test_closing_frees_the_tower(pipe):
    pipe("Hm?", [A])
    tower = weakref.ref(pipe._core.engine.tile_encoder.tower)
    pipe.close()
    gc.collect()
    assert tower() is None
    with pytest.raises(relume.RelumeError, match="closed"):
        pipe("Hm?", [A])
