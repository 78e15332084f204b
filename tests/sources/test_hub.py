"""The real hub client against a hub of our own on loopback. No file here is opened as a model."""

import json

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from relume.sources.hub import downloaded_names, find_downloaded
from relume.sources.hub_cache import cache_folder
from relume.sources.resolve import resolve
from relume.types.errors import ModelError

SPLIT = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]
PLAIN = ["config.json", "tokenizer.json", "model.safetensors"]
REPOSITORIES = {
    "owner/plain": [
        *PLAIN,
        "pytorch_model.bin",
        "onnx/model.onnx",
        "other.safetensors",
        *(f"small/{n}" for n in PLAIN),
    ],
    "owner/many": [
        *(f"m-{tag}.gguf" for tag in ("Q4_0", "Q4_0_4_4", "Q4_K_M", "UD-Q4_K_M", "Q4_K_M-hip", "f16", "bf16")),
        *("mmproj-f16.gguf", "mtp-m-Q8_0.gguf", *SPLIT),
    ],
    "owner/two": ["large-Q4_K_M.gguf", "little-Q4_K_M.gguf"],
    "owner/one": ["m.gguf"],
    "owner/tuned": [*PLAIN, "adapter_config.json", "adapter_model.safetensors"],
}


def stamped(names, version=1):
    return {name: json.dumps({"file": name, "version": version}).encode() for name in names}


def versions(source):
    return [source.read_json(role)["version"] for role in source.files]


@pytest.fixture
def hub(hub):
    for repository, names in REPOSITORIES.items():
        hub.push(repository, stamped(names))
    return hub


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("owner/plain", PLAIN),
        ("https://huggingface.co/owner/plain/blob/main/model.safetensors", PLAIN),
        ("https://huggingface.co/owner/plain/tree/main/small", [f"small/{name}" for name in PLAIN]),
        ("owner/one", ["m.gguf"]),
        ("owner/many:q4_k_m", ["m-Q4_K_M.gguf"]),
        ("hf.co/owner/many:Q4_0", ["m-Q4_0.gguf"]),
        ("owner/many:m-bf16.gguf", ["m-bf16.gguf"]),
        ("owner/many:Q8_0", SPLIT),
        ("https://huggingface.co/owner/many/tree/main/Q8_0", SPLIT),
        (f"https://huggingface.co/owner/many/resolve/main/{SPLIT[1]}?download=true", SPLIT),
        ("owner/tuned:model.safetensors", PLAIN),
    ],
)
def test_only_what_is_needed_is_downloaded_and_only_once(hub, name, files):
    source = resolve(name)
    assert hub.downloads == [source.read_json(role)["file"] for role in source.files] == files
    hub.requests.clear()
    assert resolve(name) == resolve(source.name) == source
    assert hub.requests == []


def test_a_tokenizer_needs_no_weights(hub):
    resolve("owner/plain", weights=False)
    assert hub.downloads == ["config.json", "tokenizer.json"]
    assert "weights.0" in resolve("owner/plain").files


def test_an_interrupted_download_goes_on(hub):
    hub.faults["model.safetensors"] = 400, {}
    with pytest.raises(ModelError, match=r"downloading model.safetensors of owner/plain failed \(HTTP 400\)"):
        resolve("owner/plain")
    hub.faults.clear()
    resolve("owner/plain")
    assert hub.downloads == PLAIN


@pytest.mark.parametrize("by_relume", [True, False])
def test_what_is_downloaded_does_not_change_what_a_name_means(hub, by_relume):
    for file in ("m-UD-Q4_K_M.gguf", "m-Q4_K_M-hip.gguf", "mtp-m-Q8_0.gguf"):
        resolve(f"owner/many:{file}") if by_relume else hf_hub_download("owner/many", file, cache_dir=cache_folder())
    assert resolve("owner/many").origin.first_file == "m-Q4_K_M.gguf"
    assert resolve("owner/many:Q4_K_M").origin.first_file == "m-Q4_K_M.gguf"
    assert resolve("owner/many:Q8_0").origin.first_file == SPLIT[0]


def test_a_copy_that_is_here_is_not_downloaded_in_its_other_form(hub):
    hub.push("owner/many", stamped(["m-Q8_0.gguf"]))
    resolve(f"owner/many:{SPLIT[0]}")
    assert resolve("owner/many:Q8_0", refresh=True).origin.first_file == SPLIT[0]
    assert hub.downloads == SPLIT


def test_revisions_are_kept_apart(hub):
    first = hub.revisions["owner/one", "main"]
    hub.push("owner/one", stamped(["m.gguf"], 2))
    hub.push("owner/one", stamped(["m.gguf"], 3), "refs/pr/7")
    hub.push("owner/one", stamped(["m.gguf"], 4), "v1.0")
    expected = {f"@{first}": [1], f"@{first[:8]}": [1], "@refs/pr/7": [3], ":m.gguf@v1.0": [4], "": [2]}
    assert {end: versions(resolve(f"owner/one{end}")) for end in expected} == expected
    hub.go_offline()
    assert {end: versions(resolve(f"owner/one{end}")) for end in expected} == expected
    with pytest.raises(ModelError, match="not fully downloaded"):
        resolve("owner/one@other")
    scan = scan_cache_dir(cache_folder())
    assert (scan.warnings, set(next(iter(scan.repos)).refs)) == ([], {"main", "refs/pr/7", "v1.0"})


def test_another_branch_never_stands_in_for_the_main_one(hub):
    hub.push("owner/one", stamped(["m.gguf"], 2), "trial")
    resolve("owner/one@trial")
    hub.go_offline()
    with pytest.raises(ModelError, match="not fully downloaded"):
        resolve("owner/one")


def test_a_model_changes_only_when_it_is_refreshed(hub):
    resolve("owner/plain")
    hub.push("owner/plain", stamped(["tokenizer.json"], 2))
    assert versions(resolve("owner/plain")) == [1, 1, 1]
    assert versions(resolve("owner/plain", refresh=True)) == versions(resolve("owner/plain")) == [1, 2, 1]
    assert hub.downloads == [*PLAIN, "tokenizer.json"]


def test_a_refresh_that_fails_says_so_and_changes_nothing(hub):
    resolve("owner/plain")
    hub.push("owner/plain", stamped(PLAIN, 2))
    hub.faults["model.safetensors"] = 400, {}
    with pytest.raises(ModelError, match="HTTP 400"):
        resolve("owner/plain", refresh=True)
    hub.go_offline()
    with pytest.raises(ModelError, match=r"cannot be refreshed.*HF_HUB_OFFLINE"):
        resolve("owner/plain", refresh=True)
    assert versions(resolve("owner/plain")) == [1, 1, 1]


@pytest.mark.parametrize("by_relume", [True, False])
def test_a_file_is_found_whichever_commit_brought_it(hub, by_relume):
    for version, file in enumerate(["m-Q4_0.gguf", "m-f16.gguf", "mmproj-f16.gguf"], 2):
        hub.push("owner/many", stamped(REPOSITORIES["owner/many"], version))
        resolve(f"owner/many:{file}") if by_relume else hf_hub_download("owner/many", file, cache_dir=cache_folder())
    hub.go_offline()
    assert [versions(resolve(f"owner/many:{tag}")) for tag in ("Q4_0", "F16")] == [[2], [3]]


def test_shards_of_two_commits_are_never_mixed(hub):
    hf_hub_download("owner/many", SPLIT[0], cache_dir=cache_folder())
    hub.push("owner/many", stamped(SPLIT, 2))
    hf_hub_download("owner/many", SPLIT[1], cache_dir=cache_folder())
    hub.faults[None] = 503, {}
    with pytest.raises(ModelError, match="not fully downloaded"):
        resolve("owner/many:Q8_0")
    hub.faults.clear()
    hub.push("owner/many", stamped(SPLIT, 3))
    hub.after_download = lambda file: hub.push("owner/many", stamped(SPLIT, 4))
    assert versions(resolve("owner/many:Q8_0")) == [3, 3]


def test_with_no_hub_to_ask(hub, caplog):
    source = resolve("owner/many:Q4_0")
    hub.faults[None] = 429, {}
    assert resolve("owner/many").files == source.files
    assert "Using the copy of owner/many that is on this machine" in caplog.text
    hub.go_offline()
    assert resolve("owner/many").files == source.files
    with pytest.raises(ModelError, match=r"not a file or folder here.*HF_HUB_OFFLINE"):
        resolve("owner/plain")


@pytest.mark.parametrize("is_offline", [False, True])
@pytest.mark.parametrize("damage", ["[", "[]", '{"version": 1, "files": "m", "revisions": "main"}'])
def test_a_damaged_note_costs_only_a_request(hub, damage, is_offline):
    source = resolve("owner/many:Q4_0")
    [note] = cache_folder().glob("*/.relume/*")
    assert json.loads(note.read_text())["version"] == 1
    note.write_text(damage)
    if is_offline:
        hub.go_offline()
    assert resolve("owner/many:Q4_0") == source
    assert hub.downloads == ["m-Q4_0.gguf"]


def test_a_later_releases_note_is_neither_read_nor_replaced(hub):
    source = resolve("owner/one")
    [note] = cache_folder().glob("*/.relume/*")
    note.write_text(later := '{"version": 2, "files": ["other.gguf"], "revisions": []}')
    assert resolve("owner/one") == source
    assert note.read_text() == later


def test_a_commit_that_was_asked_for_by_its_hash_never_stands_in_for_the_main_branch(hub):
    resolve("owner/one@" + hub.push("owner/one", stamped(["m.gguf"], 2), "refs/pr/7"))
    hub.go_offline()
    with pytest.raises(ModelError, match="not fully downloaded"):
        resolve("owner/one")


def test_an_adapter_is_not_passed_over_offline(hub):
    source = resolve("owner/tuned:model.safetensors")
    hub.go_offline()
    with pytest.raises(ModelError):
        resolve("owner/tuned")
    assert [*filter(None, map(find_downloaded, downloaded_names("owner/tuned")))] == [source]


def test_a_dropped_connection(hub, monkeypatch):
    monkeypatch.setattr(hub.RequestHandlerClass, "do_GET", lambda _: None)
    with pytest.raises(ModelError, match="cannot be reached"):
        resolve("owner/plain")


@pytest.mark.parametrize("file", [None, "m.gguf"])
@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "is gated; accept its terms.*HTTP 401: Its own words"),
        (403, {}, "was refused .HTTP 403: Its own words.*your token"),
        (429, {"Retry-After": "42"}, "limiting your requests .HTTP 429: Its own words.; retry in 42 s"),
        (429, {"RateLimit": '"api";r=0;t=55'}, "retry in 55 s"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "valid token.*Invalid credentials"),
        (451, {}, "HTTP 451: Its own words"),
        (503, {}, "failed to serve owner/one .HTTP 503: Its own words.; retry later"),
    ],
)
def test_what_the_hub_said_is_passed_on(hub, file, status, headers, message):
    hub.faults[file] = status, {"X-Error-Message": "Its own words"} | headers
    with pytest.raises(ModelError, match=message) as refusal:
        resolve("owner/one", check=lambda preview: preview.open())
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("status", [403, 429])
def test_what_the_hub_said_of_a_download_is_passed_on(hub, monkeypatch, status):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client tries a 429 again
    hub.faults["config.json"] = status, {"X-Error-Message": "Its own words"}
    with pytest.raises(ModelError, match=f"HTTP {status}: Its own words"):
        resolve("owner/plain")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/plian", "neither a file or folder here nor a model"),
        ("owner/a..b", "neither a file or folder here nor a model"),
        ("owner/plain@v9", "no branch, tag or commit 'v9'"),
        ("owner/many:Q4_K", "no GGUF file for 'Q4_K'; choose one of .*Q4_K_M"),
        ("owner/two", "several GGUF models.*owner/name:large-Q4_K_M.gguf"),
        ("owner/plain:Q4_0", "has no GGUF models"),
        ("owner/plain:large/", "has no folder 'large/'"),
        ("owner/plain:other.safetensors", "not among the model's weights"),
        ("owner/tuned", "PEFT adapter.*owner/name:model.safetensors"),
    ],
)
def test_refusals_download_no_weights(hub, name, message):
    with pytest.raises(ModelError, match=message):
        resolve(name)
    assert set(hub.downloads) <= {"config.json"}


def test_a_name_without_a_tag_takes_the_usual_file_and_says_so(hub, caplog):
    resolve("owner/many:Q4_0")
    assert resolve("owner/many").origin.first_file == "m-Q4_K_M.gguf"
    assert caplog.text.count("several GGUFs, so 'm-Q4_K_M.gguf' is taken") == 1


@pytest.mark.parametrize("progress", [False, True])
def test_progress_is_shown_when_asked_for(hub, capsys, monkeypatch, progress):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    resolve("owner/one", progress)
    assert ("m.gguf" in capsys.readouterr().err) == progress


def test_a_gguf_that_another_program_fetched_is_not_replaced_unasked(hub):
    hf_hub_download("owner/one", "m.gguf", cache_dir=cache_folder())
    hub.push("owner/one", stamped(["m.gguf"], 2))
    assert versions(resolve("owner/one")) == [1]
    hub.requests.clear()
    assert (versions(resolve("owner/one")), hub.requests) == ([1], [])
    assert versions(resolve("owner/one", refresh=True)) == [2]
