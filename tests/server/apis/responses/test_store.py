import tracemalloc

import openai
import pytest

from relume.server import limits
from relume.server.apis.responses import store as store_module
from relume.server.apis.responses.store import ResponseStore, StoredResponse
from relume.server.errors import ApiError
from tests.support.responses import PATH, WEATHER, call, prompt_of, respond


def test_a_chain_and_references_give_the_prompt_of_the_whole_conversation(agent):
    question = {"role": "user", "content": "Wet?"}
    first = respond(agent, "<think>Look.</think>" + call("weather", city="Oslo"), [question], tools=[WEATHER])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}
    events = respond(agent, "Yes.", [result], previous_response_id=first.id, instructions="Not kept.", stream=True)
    second, last = list(events)[-1].response, {"role": "user", "content": "Sure?"}

    respond(agent, "", [question, *first.output, result, *second.output, last])
    whole = prompt_of(agent)
    assert all(text in whole for text in ("Wet?", "Look.", "Oslo", "Rain", "Yes.", "Sure?"))
    respond(agent, "", "Sure?", previous_response_id=second.id)
    assert prompt_of(agent) == whole
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    third = respond(agent, "Very.", [question, *references, result, {"id": second.output[0].id}, last])
    assert prompt_of(agent) == whole

    agent.client.responses.delete(first.id)
    respond(agent, "", "So?", previous_response_id=third.id)  # it has its own copies
    assert prompt_of(agent).startswith(whole + "Very.")
    with pytest.raises(openai.BadRequestError, match=f"{first.id}.*on which.*{second.id}"):
        respond(agent, "", previous_response_id=second.id)


def test_get_and_delete_need_the_key(agent):
    response = respond(agent, "<think>So.</think>Hi", tools=[WEATHER], metadata={"a": "b"}, instructions="Be brief.")
    assert agent.client.responses.retrieve(response.id) == response
    stranger = agent.client.with_options(api_key="wrong").responses
    for attempt in (stranger.retrieve, stranger.delete):
        with pytest.raises(openai.AuthenticationError):
            attempt(response.id)
    with pytest.raises(openai.BadRequestError, match="streamed again"):
        agent.client.responses.retrieve(response.id, stream=True)
    agent.client.responses.delete(response.id)
    for attempt in (agent.client.responses.retrieve, agent.client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(response.id)


def test_what_is_not_stored_says_why_it_may_be(agent):
    response = respond(agent, "Hi", store=False)
    for (status, body), expected in [
        (agent.call(f"{PATH}/{response.id}"), (404, "response_not_found")),
        (agent.call(PATH, {"input": "So?", "previous_response_id": response.id}), (400, "previous_response_not_found")),
        (agent.call(PATH, {"input": [{"id": response.output[0].id}]}), (404, "item_not_found")),
    ]:
        assert (status, body["error"]["code"]) == expected
        assert "store set to false" in body["error"]["message"] and "another replica" in body["error"]["message"]


def test_what_is_recalled_has_the_limits_of_a_body(agent, monkeypatch):
    response = respond(agent, "Hi")
    monkeypatch.setattr(limits, "BODY_BYTES", 2000)
    status, body = agent.call(PATH, {"input": [{"id": response.output[0].id}] * 20})
    assert status == 413 and "stored items" in body["error"]["message"]
    monkeypatch.setattr(limits, "MESSAGES", 2)
    status, body = agent.call(PATH, {"input": "So?", "previous_response_id": response.id})
    assert status == 400 and "3 items" in body["error"]["message"]


def piece(name):
    return name.encode().ljust(2000)


def stored(name, previous=None, given=None):
    given = tuple(map(piece, given or [f"to {name}"]))
    return StoredResponse(name, previous, piece("settings") * 20, given, {f"msg {name}": piece(name)}, name.encode())


@pytest.mark.parametrize("chained", [True, False])
def test_a_long_conversation_takes_linear_memory_which_is_counted(chained):
    store, names = ResponseStore(), [str(turn) for turn in range(200)]
    tracemalloc.start()
    try:
        for turn, name in enumerate(names):
            store.add(stored(name, names[turn - 1] if turn else None) if chained else stored(name, None, names[:turn]))
        measured = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, __file__), tracemalloc.Filter(True, store_module.__file__)]
        )
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in measured.traces) <= store.held < 200 * 7000
    for name in names:
        store.delete(name)
    assert store.held == 0


def test_a_full_store_drops_what_was_used_longest_ago_and_no_link_of_a_live_chain(monkeypatch):
    monkeypatch.setattr(store_module, "STORE_BYTES", 100_000)
    store = ResponseStore()
    store.add(stored("link 0"))
    for turn in range(1, 6):
        for other in range(3):
            store.add(stored(f"other {turn} {other}"))
        store.add(stored(f"link {turn}", f"link {turn - 1}"))
        assert store.held <= 100_000
    assert store.conversation("link 5") == [piece(f"{to}link {turn}") for turn in range(6) for to in ("to ", "")]
    assert store.item("msg other 5 2", "") == piece("other 5 2")
    for gone in (lambda: store.get("other 1 0"), lambda: store.item("msg other 1 0", "")):
        with pytest.raises(ApiError, match="to make room"):
            gone()
