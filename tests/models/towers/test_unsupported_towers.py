"""A model whose tower Relume does not run works on text, and says why it takes no picture."""

import base64
import io

import numpy as np
import openai
import pytest
from PIL import Image

import relume
from relume.cli.main import main
from tests.support.server import hosting
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_mmproj import save_mmproj
from tests.support.tiny_models import TinyModel, tiny_model
from tests.support.tiny_vlms import picture, tiny_vlm
from tests.support.vlm_reference import load_core

DECODERS = {"mistral3": "ministral3", "lfm2_vl": "lfm2", "lfm3_vl": "lfm3"}
SHORT = ["--max-new-tokens", "4", "--threads", "1"]
CAUSE = "Relume does not run (the )?vision tower"


@pytest.fixture(params=[*DECODERS, "ollama", "beside", "hub"])
def model(request, tmp_path):
    """Its name, and the path of its decoder alone."""
    kind = request.param
    text = tiny_model(DECODERS.get(kind, "ministral3"))
    if kind in DECODERS:
        config = {"model_type": kind, "text_config": text.config, "vision_config": {}}
        tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in text.tensors.items()}
        tensors |= {f"model.{name}.weight": np.ones(4) for name in ("vision_tower.norm", "multi_modal_projector.norm")}
        return TinyModel(config, tensors).save(tmp_path / "whole"), text.save(tmp_path / "alone")
    file, alone = to_gguf(text), text.save_gguf(tmp_path / "alone.gguf")
    (folder := tmp_path / "whole").mkdir()
    if kind == "ollama":
        file.keys["vision.block_count"] = 1
        file.tensors |= {"v.encoder_norm.weight": np.ones(4), "mm.norm.weight": np.ones(4)}
    else:
        save_mmproj(tiny_vlm("llava"), folder / "mmproj-F16.gguf", projector="pixtral")
    path = file.save(folder / "name-Q8_0.gguf")
    if kind == "hub":
        request.getfixturevalue("hub").push_folder("owner/name", folder)
    return "owner/name:Q8_0" if kind == "hub" else path, alone


def test_the_commands_and_pipelines(model, tmp_path, capsys, monkeypatch):
    def run(*arguments):
        return main([str(each) for each in arguments]), *capsys.readouterr()

    name, alone = model
    assert run("info", name)[0] == 0
    status, answer, _ = run("generate", name, "Hm?", *SHORT)
    assert (status, answer) == run("generate", alone, "Hm?", *SHORT)[:2] == (0, answer)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hm?\n")))
    assert run("chat", name, *SHORT)[:2] == (0, answer)
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "Hm?"}\n')
    assert run("batch", name, rows, "--output", tmp_path / "out.jsonl", *SHORT)[0] == 0

    Image.fromarray(picture()).save(cat := tmp_path / "cat.png")
    status, _, message = run("generate", name, "--image", cat, "Hm?", *SHORT)
    assert (status, "Relume does not run" in message, message.strip().count("\n")) == (1, True, 0)
    pipe = relume.ContinuousBatchingPipeline(name, threads=1)
    for _ in range(2):
        assert pipe.generate(["Hm?"], images=[[]], max_new_tokens=4)[0].texts == [answer.removesuffix("\n")]
        with pytest.raises(relume.InputError, match=CAUSE):
            pipe.generate(["Hm?"], images=[[picture()]])
    with pytest.raises(relume.ModelError, match=CAUSE):
        relume.VLMPipeline(name)


@pytest.mark.parametrize("model", ["mistral3", "hub"], indirect=True)
def test_the_server(model):
    Image.fromarray(picture()).save(png := io.BytesIO(), "PNG")
    part = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()},
    }
    with hosting(load_core(model[0])) as server:
        with pytest.raises(openai.BadRequestError, match=CAUSE):
            server.chat([{"role": "user", "content": [part]}])
        assert server.chat(max_tokens=2).usage.completion_tokens == 2


@pytest.mark.parametrize("model", ["hub"], indirect=True)
def test_such_an_mmproj_is_not_downloaded(model, hub, capsys):
    assert main(["info", model[0]]) == 0
    assert "Vision tower: not usable: Relume does not run vision towers with the 'pixtral'" in capsys.readouterr().out
    with pytest.raises(relume.ModelError, match="pixtral"):
        relume.VLMPipeline(model[0])
    assert hub.weights_downloaded() == ["name-Q8_0.gguf"]
