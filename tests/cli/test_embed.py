import json

import numpy as np
import pytest

from tests.support.retrieval_models import MAX_LENGTH, WIDTH, TinyEmbedder, TinyReranker

TEXTS = ["the sky is blue", "a b"]
LONG = "abc " * MAX_LENGTH


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return TinyEmbedder(tmp_path_factory.mktemp("embed") / "embedder")


@pytest.fixture
def embed(relume_command, embedder):
    return lambda *arguments, stdin=b"": relume_command("embed", embedder.path, "--no-cache", *arguments, stdin=stdin)


def rows(result):
    assert result.status == 0, result.err
    return {row["id"]: row["embedding"] for row in map(json.loads, result.out.splitlines())}


def test_every_source_gives_the_same_vectors(embed, embedder, tmp_path):
    expected = rows(embed(*TEXTS))
    embedder.assert_embeds([expected[1], expected[2]], TEXTS)
    assert rows(embed(stdin=b"\xef\xbb\xbfthe sky is blue\r\n\r\na b")) == expected
    lines = b'"the sky is blue"\n{"text": "a b", "image": 7}\n'
    assert rows(embed("--format", "jsonl", stdin=lines)) == expected
    (table := tmp_path / "texts.csv").write_text("Id;Text\nx;the sky is blue\ny;a b\n")
    assert rows(embed("-i", table)) == {"x": expected[1], "y": expected[2]}
    assert embed("-i", table, "-o", tmp_path / "out.npy").status == 0
    assert np.load(tmp_path / "out.npy").tolist() == list(expected.values())
    assert embed(*TEXTS, "-o", tmp_path / "out.jsonl").status == 0
    assert (tmp_path / "out.jsonl").read_text() == embed(*TEXTS).out


@pytest.mark.parametrize(
    ("arguments", "read", "dimensions"),
    [
        (["sky", "--as", "query"], "q: sky", WIDTH),
        (["sky", "--as", "document"], "d: sky", WIDTH),
        (["sky", "--prompt", "find ", "--dimensions", 8], "find sky", 8),
        ([LONG, "--truncate"], LONG, WIDTH),
        ([LONG, "--truncate", "--max-length", 5], "abc", WIDTH),
    ],
)
def test_options(embed, embedder, arguments, read, dimensions):
    embedder.assert_embeds([rows(embed(*arguments))[1]], [read], dimensions)


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["a", LONG], "", f"text 2 has more than the {MAX_LENGTH} tokens that fit; shorten it, or give --truncate"),
        ([], f"a\n{LONG}", "row 2 of standard input has more"),
        ([], "\n", "standard input holds no texts"),
        (["--format", "jsonl"], '"a"\n{"prompt": "a"}', 'row 2 of standard input: the row has no "text"'),
        (["--format", "csv"], "title\na", "error: standard input has no column 'text'"),
        (["a", "-i", "texts.txt"], "", "give texts or --input"),
        (["a", "--max-length", 99], "", f"--max-length is 99, but this model takes 1 to {MAX_LENGTH}"),
    ],
)
def test_a_refusal_leaves_an_earlier_output_as_it_was(embed, tmp_path, arguments, stdin, message):
    (output := tmp_path / "out.npy").write_text("earlier")
    result = embed(*arguments, "-o", output, stdin=stdin.encode())
    assert result.status == 1
    assert message in result.err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_the_other_commands_know_what_a_model_is_for(relume_command, embedder, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("relume.loading.store.digests.TIME_STEP_NS", 0)  # the index skips files that are this new
    reranker, cache = TinyReranker(tmp_path / "reranker"), ["--cache-dir", tmp_path / "cache"]
    assert f"embeddings of {WIDTH} values, normalised\nPooling:      mean" in relume_command("info", embedder.path).out
    assert "Task:         reranking" in relume_command("info", reranker.path).out
    assert "is a reranker" in relume_command("embed", reranker.path, "a", *cache).err
    assert "is not an embedding model" in relume_command("embed", tiny_llama, "a", *cache).err
    assert relume_command("embed", embedder.path, "a", *cache).status == 0
    listed = [line for line in relume_command("models", *cache).out.splitlines() if str(embedder.path) in line]
    assert "bert embedder" in listed[0]
