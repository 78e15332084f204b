"""Which head the commands draft with: the model's own, one beside it, one from the hub, or none."""

import re
import subprocess
import sys

import pytest

from relume import LLMPipeline, draft_model
from relume.types.errors import ConfigError, ModelError
from tests.support.draft_heads import head_alone, tiny_assistant, watching_guesses, with_right_head, without_head
from tests.support.server import serving
from tests.support.tiny_models import tiny_model

MODEL, HEAD = "Tiny-9B-Q8_0.gguf", "mtp-Tiny-9B-Q8_0.gguf"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, qwen, gemma = tmp_path_factory.mktemp("heads"), tiny_model("qwen3_5_text"), tiny_model("gemma4_text")
    return {
        "folder": qwen.save(folder / "whole"),
        "whole": qwen.save_gguf(folder / "whole.gguf"),
        "qwen": without_head(qwen).save_gguf(folder / "qwen.gguf"),
        "head": head_alone(qwen, folder / "head.gguf"),
        "gemma": gemma.save_gguf(folder / "gemma.gguf"),
        "assistant": tiny_assistant(gemma).save_gguf(folder / "assistant.gguf"),
    }


@pytest.fixture
def beside(files, tmp_path):
    """Lays out a folder, and gives the first of its files."""

    def lay_out(names):
        for name, kind in names.items():
            (path := tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files[kind].read_bytes())
        return tmp_path / "models" / next(iter(names))

    return lay_out


@pytest.fixture
def ask(relume_command):
    def run(model, *options):
        with watching_guesses() as seen:
            result = relume_command("generate", model, "The dog", "--raw", "--max-new-tokens", 8, *options)
        result.drafted = bool(seen)
        return result

    return run


@pytest.mark.parametrize("kind", ["folder", "whole"])
def test_a_models_own_head_drafts_unless_it_is_turned_off(ask, files, kind):
    runs = [ask(files[kind], "--seed", 1, "--temperature", 1, *options) for options in ([], ["--mtp"], ["--no-mtp"])]
    assert [run.drafted for run in runs] == [True, True, False]
    assert runs[0].out.strip() and len({(run.status, run.out) for run in runs}) == 1


def test_chat_drafts_too_and_a_pipeline_only_when_told(relume_command, files):
    with watching_guesses() as seen:
        LLMPipeline(files["whole"]).generate("The dog", max_new_tokens=8, apply_chat_template=False)
        assert not seen
        assert relume_command("chat", files["whole"], "--max-new-tokens", 8, stdin=b"Hello\n").status == 0
        assert seen


def test_the_summary_counts_the_drafts(relume_command, tmp_path):
    folder, options = with_right_head("qwen3_5_text", tmp_path)[0], ["--no-prompt-lookup", "--max-new-tokens", 30]
    for command in (["generate", folder, "Hello"], ["chat", folder]):
        drafted, plain = (relume_command(*command, *options, *off, stdin=b"Hello\n") for off in ([], ["--no-mtp"]))
        accepted, drafts = map(int, re.search(r"(\d+) of (\d+) drafts accepted", drafted.err).groups())
        assert 10 < accepted <= drafts and "drafts" not in plain.err and drafted.out == plain.out


def test_a_batch_drafts_and_writes_the_same_file(relume_command, files, tmp_path):
    (rows := tmp_path / "rows.txt").write_text("The dog\n", encoding="utf-8")
    for name, options in (("drafted", []), ("plain", ["--no-mtp"])):
        with watching_guesses() as seen:
            run = relume_command("batch", files["whole"], rows, "-o", tmp_path / name, "--max-new-tokens", 8, *options)
        assert (run.status, bool(seen)) == (0, not options)
    assert (tmp_path / "drafted").read_bytes() == (tmp_path / "plain").read_bytes()


def test_a_server_drafts_and_gives_the_same_answer(tmp_path):
    folder = with_right_head("qwen3_5_text", tmp_path)[0]
    with serving(folder, "--no-prompt-lookup") as server:
        text = server.chat(max_tokens=30, temperature=0).choices[0].message.content
        steps = server.metric("time_between_tokens_seconds_count")
    assert text == LLMPipeline(folder).generate("Hello there", max_new_tokens=30) and 0 < steps < 22


@pytest.mark.parametrize(
    ("names", "drafts"),
    [
        ({MODEL: "qwen", HEAD: "head"}, True),
        ({MODEL: "gemma", "MTP/Tiny-9B-BF16-MTP.gguf": "assistant"}, True),
        ({MODEL: "gemma", "mtp-F16.gguf": "assistant"}, True),
        ({MODEL: "gemma", "Other-Q8_0.gguf": "qwen", "mtp-F16.gguf": "head"}, False),  # of either
        ({MODEL: "qwen", "mtp-Tiny-27B-Q8_0.gguf": "head"}, False),
        ({MODEL: "qwen", "Tiny-9B-MTP-Q8_0.gguf": "whole"}, False),
    ],
)
def test_a_head_beside_the_model_drafts_if_it_is_named_after_it(ask, beside, names, drafts):
    run = ask(model := beside(names))
    assert (run.status, run.drafted, run.out) == (0, drafts, ask(model, "--no-mtp").out)
    assert "draft head" not in run.err


def test_a_head_that_does_not_fit_is_a_warning_unless_it_was_asked_for(ask, beside, files):
    model = beside({MODEL: "qwen", HEAD: "assistant"})
    cause = "Its head is for gemma4, and the model is a qwen3_5."
    runs = [ask(model, *options) for options in ([], ["--mtp"], ["--draft-model", files["assistant"]])]
    assert [(run.status, run.drafted, cause in run.err) for run in runs] == [(0, False, True), *[(1, False, True)] * 2]


def test_a_head_on_the_hub_is_downloaded_when_asked_for_and_drafts_from_then_on(ask, hub, files):
    others = {"mtp-Tiny-9B-BF16.gguf": b"larger", "dflash-Tiny-9B-Q8_0.gguf": b"of another kind"}
    hub.push("owner/tiny", {MODEL: files["gemma"], HEAD: files["assistant"], **others})
    plain = ask("owner/tiny:Q8_0")
    assert (plain.status, plain.drafted, hub.weights_downloaded()) == (0, False, [MODEL])
    assert ask("owner/tiny:Q8_0", "--mtp").drafted and hub.weights_downloaded() == [MODEL, HEAD]
    hub.requests.clear()
    for options in ([], ["--mtp"], ["--draft-model", f"owner/tiny:{HEAD}"]):
        run = ask("owner/tiny:Q8_0", *options)
        assert (run.drafted, run.out, hub.requests) == (True, plain.out, [])


def test_a_repository_without_a_head_is_an_error_only_if_one_was_asked_for(ask, hub, files):
    hub.push("owner/tiny", {MODEL: files["qwen"], "mtp-Tiny-27B-Q8_0.gguf": files["head"]})
    run, asked = ask("owner/tiny"), ask("owner/tiny", "--mtp")
    assert (run.status, run.drafted, "draft head" in run.err) == (0, False, False)
    assert asked.status == 1 and "has no mtp-*.gguf that is named after" in asked.err


def test_a_head_on_the_hub_that_does_not_fit_is_not_downloaded(ask, hub, files):
    hub.push("owner/tiny", {MODEL: files["gemma"], HEAD: files["head"]})
    for options in (["--mtp"], ["--draft-model", "owner/tiny:mtp"]):
        run = ask("owner/tiny", *options)
        assert (run.status, "Its head is for qwen3_5" in run.err, hub.weights_downloaded()) == (1, True, [MODEL])


def test_an_assistant_from_the_hub_drafts_and_is_not_listed_as_a_model(ask, relume_command, hub, files, tmp_path):
    hub.push_folder("owner/assistant", tiny_assistant(tiny_model("gemma4_text")).save(tmp_path / "assistant"))
    assert "only drafts tokens" in ask("owner/assistant").err and not hub.weights_downloaded()
    assert ask(files["gemma"], "--draft-model", "owner/assistant").drafted
    assert relume_command("models", "--names").out == f"{files['gemma']}\n"


@pytest.mark.parametrize("family", ["nemotron_h", "glm4_moe_lite"])
def test_other_families_leave_their_heads_unused(ask, family, tmp_path):
    model = tiny_model(family).save_gguf(tmp_path / MODEL)
    (tmp_path / HEAD).write_bytes(b"never opened")
    run, asked = ask(model), ask(model, "--mtp")
    assert (run.status, run.drafted, "draft head" in run.err) == (0, False, False)
    assert asked.status == 1 and "runs no MTP head for the family" in asked.err


def test_what_cannot_work_is_refused_with_its_cause(files):
    with pytest.raises(ConfigError, match="has no MTP head"):
        LLMPipeline(files["qwen"], mtp=True)
    for head in ("head", "assistant"):
        with pytest.raises(ModelError, match="only drafts tokens for a larger model"):
            LLMPipeline(files[head])
    with pytest.raises(ConfigError, match="cannot have its own kv_cache_type"):
        LLMPipeline(files["qwen"], draft_model=draft_model(files["head"], kv_cache_type="u8"))
    with pytest.raises(ConfigError, match="not both"):
        LLMPipeline(files["whole"], mtp=True, draft_model=draft_model(files["head"]))
    with pytest.raises(ConfigError, match="mtp must be"):
        LLMPipeline(files["whole"], mtp="yes")


def test_info_shows_a_head_wherever_it_is(relume_command, files, beside, hub):
    def shown(model):
        return relume_command("info", model).out.partition("Draft head:")[2].strip()

    assert shown(files["whole"]).startswith("in the model; ") and not shown(files["qwen"])
    assert re.fullmatch(f"{HEAD}; .* --no-mtp", shown(beside({MODEL: "qwen", HEAD: "head"})))
    assert shown(beside({MODEL: "qwen", HEAD: "assistant"})).startswith("not usable: Its head is for gemma4")
    hub.push("owner/tiny", {MODEL: files["gemma"], HEAD: files["assistant"]})
    hub.push("owner/plain", {MODEL: files["gemma"]})
    assert re.fullmatch(f"{HEAD}; .* downloaded with --mtp", shown("owner/tiny"))
    assert not shown("owner/plain") and not hub.weights_downloaded()


def test_a_warm_start_with_any_drafter_parses_no_header(ask, files, beside):
    cases = [
        [files["whole"]],
        [beside({MODEL: "gemma", HEAD: "assistant"})],
        [files["qwen"], "--draft-model", files["head"]],
        [files["qwen"], "--draft-model", files["whole"]],
    ]
    assert [ask(*case).drafted for case in cases] == [True, True, True, False]
    script = f"""
import sys
from relume.cli.main import main
from relume.sources.resolve import Source
del Source.open, Source.read_metadata
for case in {[list(map(str, case)) for case in cases]!r}:
    assert main(["generate", *case, "The dog", "--raw", "--max-new-tokens", "8"]) == 0
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()
    assert not {b"relume.models.families", b"huggingface_hub", b"filelock", b"jinja2", b"torch"} & set(modules)
    assert b"relume.models.encoder" not in modules
