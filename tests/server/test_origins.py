"""Pages in a browser: the server's own and the allowed ones work, and no other makes it work."""

import pytest
from starlette.responses import JSONResponse
from starlette.testclient import TestClient

from relume import ConfigError
from relume.server.origins import OriginGuard, read_origin

ALLOWED = "http://localhost:3000"


def ask(headers, allowed=(), has_key=False, method="POST"):
    """The response, and whether the application saw the request."""
    reached = []

    async def app(scope, receive, send):
        reached.append(True)
        await JSONResponse({})(scope, receive, send)

    client = TestClient(OriginGuard(app, allowed, has_key), base_url="http://127.0.0.1:8000")
    return client.request(method, "/v1/completions", headers=headers), bool(reached)


def own(host, scheme="http"):
    return {"Origin": f"{scheme}://{host}", "Host": host}


@pytest.mark.parametrize(
    "headers",
    [
        {},
        *map(own, ["127.0.0.1:8000", "[::1]:8000", "192.168.1.5:8000", "localhost:8000", "box:8000", "box.local"]),
        own("chat.example", "https"),
        {"Origin": "https://chat.example", "Sec-Fetch-Site": "same-origin"},  # a proxy has changed the host
    ],
)
def test_programs_and_the_servers_own_page_are_served_without_cors(headers):
    response, reached = ask(headers)
    assert reached and response.status_code == 200
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("method", ["POST", "OPTIONS"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example", "Sec-Fetch-Site": "cross-site"},
        {"Origin": "http://127.0.0.1:9000", "Sec-Fetch-Site": "same-site"},
        {"Origin": "http://127.0.0.1:9000"},
        {"Origin": ALLOWED + ".other.example"},
        {"Origin": "null"},
        {"Origin": "http://["},
        own("other.example:8000"),  # its name has been pointed at the server
    ],
)
def test_any_other_page_is_refused_before_any_work(headers, method):
    response, reached = ask(headers, [ALLOWED], method=method)
    assert not reached and response.status_code == 403
    assert "--allow-origin" in response.json()["error"]["message"]
    assert "access-control-allow-origin" not in response.headers


def test_with_a_key_the_own_page_works_under_any_name():
    assert ask(own("chat.example:8000"), has_key=True)[1]
    assert not ask({"Origin": "http://other.example"}, has_key=True)[1]


@pytest.mark.parametrize("allowed", [ALLOWED, "*"])
def test_an_allowed_page_gets_its_preflight_and_may_read_the_answer(allowed):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    response, reached = ask({"Origin": ALLOWED} | asked, [allowed], method="OPTIONS")
    assert not reached and response.status_code == 200  # and so it needs no key
    assert response.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    response, reached = ask({"Origin": ALLOWED}, [allowed])
    assert reached and response.headers["access-control-allow-origin"] == allowed


def test_an_origin_is_read_as_a_browser_spells_it():
    given = ["HTTP://Localhost:3000/", "https://a.example:443", "http://a.example:8080", "app://obsidian.md"]
    assert list(map(read_origin, given)) == [ALLOWED, "https://a.example", "http://a.example:8080", "app://obsidian.md"]
    for wrong in ("localhost:3000", "http://a.example/chat", "https://*.example", "null", "", "http://a,http://b"):
        with pytest.raises(ConfigError, match="like http://localhost:3000"):
            read_origin(wrong)
