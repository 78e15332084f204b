"""openai-agents and pydantic-ai with their defaults: the environment gives them only an address and a key."""

import asyncio

import pytest
from pydantic import BaseModel

from tests.support.responses import call, prompt_of

CALL = call("weather", city="Oslo")
THOUGHT_AND_CALL = "<think>I must look.</think>" + CALL


class Report(BaseModel):
    wet: bool


@pytest.fixture(autouse=True)
def environment(agent, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", agent.url + "/v1")
    monkeypatch.setenv("OPENAI_API_KEY", agent.api_key)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # traces would go to OpenAI


def weather_tool(agent, first, then):
    """The model says `first`, and `then` once the tool has run."""

    def weather(city: str) -> str:
        """Looks outside."""
        agent.actor.learn(then)
        return f"Rain in {city}"

    agent.actor.learn(first)
    return weather


def check_last_prompt(agent, first):
    assert f"{first}<|im_end|>\n<|im_start|>tool\nRain in Oslo<|im_end|>" in prompt_of(agent)
    assert "Be brief." in prompt_of(agent)


def test_openai_agents(agent):
    """Its default settings turn thinking off."""
    import agents  # it takes seconds, which other tests should not wait for

    agents.set_tracing_disabled(True)

    def make(then, **fields):
        return agents.Agent(
            "A", instructions="Be brief.", tools=[agents.function_tool(weather_tool(agent, CALL, then))], **fields
        )

    async def run():
        assert (await agents.Runner.run(make("It rains."), "Wet?")).final_output == "It rains."
        check_last_prompt(agent, CALL)
        result = agents.Runner.run_streamed(make("It pours."), "Wet?")
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert text == result.final_output == "It pours."
        check_last_prompt(agent, CALL)
        result = await agents.Runner.run(
            make('{"wet": true}', output_type=Report), "Wet?", auto_previous_response_id=True
        )
        assert result.final_output == Report(wet=True)
        check_last_prompt(agent, CALL)

    asyncio.run(run())


def test_pydantic_ai(agent):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel

    def make(then, **fields):
        return Agent(
            "openai:any", instructions="Be brief.", tools=[weather_tool(agent, THOUGHT_AND_CALL, then)], **fields
        )

    async def run():
        assert isinstance(make("").model, OpenAIResponsesModel)
        assert (await make("It rains.").run("Wet?")).output == "It rains."
        check_last_prompt(agent, THOUGHT_AND_CALL)
        async with make("It pours.").run_stream("Wet?") as result:
            assert "".join([text async for text in result.stream_text(delta=True)]) == "It pours."
        check_last_prompt(agent, THOUGHT_AND_CALL)
        result = await make(call("final_result", wet=True), output_type=Report).run("Wet?")
        assert result.output == Report(wet=True)

    asyncio.run(run())
