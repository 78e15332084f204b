import json
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

from tests.support.retrieval_models import TinyEmbedder, TinyReranker
from tests.support.tiny_vlms import picture, tiny_vlm

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *arguments, stdin=""):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_generate(tiny_llama):
    assert re.search(r"First token after \d+ ms", run("generate.py", "-m", tiny_llama))


def test_chat(tiny_llama):
    assert run("chat.py", "-m", tiny_llama, stdin="Hello\nWhy?\n").count("Answer: ") == 2


def test_async_tasks(tiny_llama):
    output = run("async_tasks.py", "-m", tiny_llama, "-n", "4")
    assert len(re.findall(r"^What is the capital of \w+\? ", output, re.MULTILINE)) == 3


def test_pictures(tmp_path):
    Image.fromarray(picture()).save(path := tmp_path / "picture.jpg")
    assert run("pictures.py", "-m", tiny_vlm().save(tmp_path / "model"), path).count("First token after") == 2


def test_structured_output(tiny_llama):
    assert json.loads(run("structured_output.py", "-m", tiny_llama)).keys() == {"capital", "in_europe"}


def test_tool_calls(tiny_llama):
    assert re.fullmatch(r"(forecast|clock) \{'city': '\w+'(, 'days': \d)?\}\n", run("tool_calls.py", "-m", tiny_llama))


def test_reasoning(tiny_llama):
    output = run("reasoning.py", "-m", tiny_llama, "-n", "8", "--opened")
    assert re.fullmatch(r"\nThe thought had [1-9]\d* characters.\n", output)


def test_retrieval(tmp_path):
    embedder, reranker = TinyEmbedder(tmp_path / "embedder"), TinyReranker(tmp_path / "reranker")
    passages = ["one", "a second", "the third", "four"]
    (file := tmp_path / "passages.txt").write_text("\n\n".join(passages))
    lines = run("retrieval.py", file, "which", "-m", embedder.path, "-r", reranker.path).splitlines()
    best = sorted(passages, key=lambda passage: -reranker.score("which", passage))[:3]
    assert [line.partition(" ")[2] for line in lines] == best


def test_speculative_decoding(tiny_llama):
    looked_up, _ = run("speculative_decoding.py", "-m", tiny_llama).rsplit("Accepted", 1)
    drafted, counts = run("speculative_decoding.py", "-m", tiny_llama, "-d", tiny_llama).rsplit("Accepted", 1)
    assert looked_up == drafted
    assert int(counts.split()[0]) > 0


def test_continuous_batching_gives_the_same_answers_in_both_modes(tiny_llama):
    output = run("continuous_batching.py", "-m", tiny_llama, "-n", "4")
    assert re.findall(r"^Answer (\d) \(", output, re.MULTILINE) == list("00120120")
    assert "Request was" not in output
    assert run("continuous_batching.py", "-m", tiny_llama, "-n", "4", "--dynamic_split_fuse") == output
