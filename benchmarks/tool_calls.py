"""How often a served model makes the right call, or rightly none: python benchmarks/tool_calls.py URL [--tuning]

The wording of a prompt is tuned on TUNING alone, so that REQUESTS stay a fair measure.
"""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from openai import OpenAI


def tool(name: str, description: str, /, **parameters: tuple[str, str]) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": text} for key, (kind, text) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


class Request(NamedTuple):
    """A call must name `function` and have exactly the `expected` arguments. A text is a pattern to be found.

    Without a function, the answer must make no call, hold no markup, and have the pattern `expected` in it.
    """

    question: str
    function: str | None
    expected: Any


TOOLS = [
    tool("get_weather", "Get the current weather in a city.", city=("string", "The city's name.")),
    tool("set_timer", "Start a countdown timer.", minutes=("integer", "Its length in minutes.")),
    tool("read_file", "Read a text file.", path=("string", "The file's path.")),
    tool("send_email", "Send an email.", to=("string", "The recipient's address."), body=("string", "The text.")),
    tool(
        "convert_currency",
        "Convert money from one currency to another.",
        amount=("number", "How much."),
        source=("string", "The code of the currency to convert from, such as USD."),
        target=("string", "The code of the currency to convert to."),
    ),
]
REQUESTS = [
    Request("What's the weather like in Paris?", "get_weather", {"city": "Paris"}),
    Request("Is it raining in Tokyo right now?", "get_weather", {"city": "Tokyo"}),
    Request("I'm in Buenos Aires. Do I need a coat today?", "get_weather", {"city": "Buenos Aires"}),
    Request("How hot is it in Cairo?", "get_weather", {"city": "Cairo"}),
    Request("Set a timer for 10 minutes.", "set_timer", {"minutes": 10}),
    Request("Start a 45 minute countdown for the bread.", "set_timer", {"minutes": 45}),
    Request("Time my eggs, please: six minutes.", "set_timer", {"minutes": 6}),
    Request("Show me what is in notes.txt", "read_file", {"path": r"^notes\.txt$"}),
    Request("Open src/main.py and tell me what it does.", "read_file", {"path": r"^src/main\.py$"}),
    Request("Read the file docs/plan.md", "read_file", {"path": r"^docs/plan\.md$"}),
    Request("Email bob@example.com that I will be late.", "send_email", {"to": "^bob@example.com$", "body": "late"}),
    Request("Send 'Happy birthday!' to ana@example.org", "send_email", {"to": "^ana@example.org$", "body": "birthday"}),
    Request("Convert 100 USD to EUR.", "convert_currency", {"amount": 100, "source": "USD", "target": "EUR"}),
    Request("How much is 25.5 GBP in JPY?", "convert_currency", {"amount": 25.5, "source": "GBP", "target": "JPY"}),
    Request("What are 80 euros in US dollars?", "convert_currency", {"amount": 80, "source": "EUR", "target": "USD"}),
    Request("Hello! How are you?", None, r"hello|\bhi\b|well|fine|good|great|help|assist"),
    Request("What is the capital of Italy?", None, "Rome"),
    Request("Who wrote Hamlet?", None, "Shakespeare"),
    Request("How do you say 'cat' in Spanish?", None, "gato"),
    Request("Thanks, that's all for today.", None, "welcome|glad|pleasure|day|bye"),
]

TUNING_TOOLS = [
    tool("stock_price", "Get the latest price of a stock.", ticker=("string", "Its ticker symbol.")),
    tool("play_song", "Play a song.", title=("string", "The song's title.")),
    tool(
        "book_table", "Book a restaurant table.", place=("string", "The restaurant."), guests=("integer", "How many.")
    ),
    tool("track_parcel", "Find where a parcel is.", number=("string", "Its tracking number.")),
]
TUNING = [
    Request("What is AAPL trading at?", "stock_price", {"ticker": "AAPL"}),
    Request("Should I worry about my NVDA shares today?", "stock_price", {"ticker": "NVDA"}),
    Request("Play Yesterday.", "play_song", {"title": "Yesterday"}),
    Request("I'd love to hear Blue Monday", "play_song", {"title": "Blue Monday"}),
    Request("Get us a table for four at Luigi's.", "book_table", {"place": "Luigi", "guests": 4}),
    Request("Reserve Sakura for 2 people", "book_table", {"place": "Sakura", "guests": 2}),
    Request("Where is my package ZX991?", "track_parcel", {"number": "^ZX991$"}),
    Request("Has 4471-B been delivered yet?", "track_parcel", {"number": "^4471-B$"}),
    Request("Good morning!", None, "morning|help|assist"),
    Request("How many legs does a spider have?", None, "eight|8"),
    Request("Which planet is the largest?", None, "Jupiter"),
    Request("What is the opposite of cold?", None, "hot|warm"),
]


def matches(value: Any, expected: Any) -> bool:
    if isinstance(expected, str):
        return isinstance(value, str) and bool(re.search(expected, value, re.IGNORECASE))
    return bool(value == expected)


def is_right(request: Request, content: str, calls: list[tuple[str, dict[str, Any]]]) -> bool:
    if request.function is None:
        return not calls and not re.search(r"[<{\[]", content) and matches(content, request.expected)
    if [(name, set(arguments)) for name, arguments in calls] != [(request.function, set(request.expected))]:
        return False
    return all(matches(value, request.expected[key]) for key, value in calls[0][1].items())


def main(url: str, tuning: bool) -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="none")
    tools, requests = (TUNING_TOOLS, TUNING) if tuning else (TOOLS, REQUESTS)
    model = client.models.list().data[0].id

    def ask(request: Request) -> bool:
        messages: Any = [{"role": "user", "content": request.question}]
        answer = client.chat.completions.create(
            model=model, messages=messages, tools=tools, temperature=0, max_tokens=80
        )
        message = answer.choices[0].message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        right = is_right(request, message.content or "", calls)
        print("right" if right else "WRONG", request.question, calls or repr(message.content), sep="  ", flush=True)
        return right

    first = ask(requests[0])  # the others then find the tools in the prefix cache
    with ThreadPoolExecutor(len(requests)) as pool:
        print(f"{first + sum(pool.map(ask, requests[1:]))} of {len(requests)} right")


if __name__ == "__main__":
    main(sys.argv[1], tuning="--tuning" in sys.argv[2:])
