"""A server gets a narrow token of the end user's, from an authorization server on oidc-provider."""

import asyncio
import contextlib
import json
import time

import httpx
import jwt
import pytest
from mcp import MCPError

from endpoint.clients import in_both_eras, over_http, text_of, until
from harness import NODE, Project, refusal_code, reserved_address, server

pytestmark = pytest.mark.anyio
CLIENT_SECRET = "the gateway's: 100% secret+"


@pytest.fixture(scope="module")
def issuer():
    with server("node/authorization-server.ts", program=NODE) as url:
        yield url


class Site:
    def __init__(self, folder, issuer, notes):
        self.folder, self.issuer, self.notes = folder, issuer, notes
        self.user_tokens = []
        self.keys = jwt.PyJWKSet.from_dict(httpx.get(f"{issuer}/jwks").json())
        self.new_exchanges()

    def agent(self, audience, **exchange):
        usual = {"url": f"{self.issuer}/token", "audience": audience, "scopes": "notes:list"}
        client = {"client_id": "reachgate", "client_secret": CLIENT_SECRET}
        return {
            "url": self.notes.url,
            "protocol": "mcp",
            "token_exchange": usual | client | exchange,
            "capabilities": {
                "read": {"scopes": "notes:read"},
                "write": {"scopes": "notes:write", "params": {"text": "string"}},
            },
        }

    @contextlib.contextmanager
    def serving(self, **agents):
        """Afterwards, checks that no token is in the gateway's output or in its files."""
        users = {"issuer": self.issuer, "audience": "gateway", "jwks": f"{self.issuer}/jwks"}
        callers = {
            "user": {"auth": {"jwt": users}, "starts_tasks": True},
            "job": {"auth": {"token": "job-token"}, "starts_tasks": True},
        }
        grants = [{"from": "*", "allow": f"{name}/*"} for name in agents]
        config = {"version": 1, "listen": "127.0.0.1:0", "grants": grants}
        project = Project(self.folder, json.dumps(config | {"agents": callers | agents}))
        with project.serving() as gateway:
            yield gateway
        assert project.records()
        files = [file for file in (self.folder / ".reachgate").rglob("*") if file.is_file()]
        kept = project.said.encode() + b"".join(file.read_bytes() for file in files)
        signatures = [token.split(".")[2] for token in self.user_tokens + self.tokens_received()]
        assert [it for it in [*signatures, CLIENT_SECRET] if it.encode() in kept] == []

    def sign_in(self, user):
        self.user_tokens.append(httpx.get(f"{self.issuer}/login/{user}").json()["access_token"])
        return self.user_tokens[-1]

    def new_exchanges(self):
        return [tuple(it.values()) for it in httpx.get(f"{self.issuer}/exchanges").json()]

    def tokens_received(self, *methods):
        return [token_in(request) for request in self.notes.received(*methods)]

    def rights_in(self, request):
        """The user, audience and scope of the token with which the server got this request."""
        options = {"verify_aud": False}
        claims = jwt.decode(token_in(request), self.keys.keys[0], options=options)
        return claims["sub"], claims["aud"], claims["scope"]


def token_in(request):
    return request["headers"]["authorization"].removeprefix("Bearer ")


@pytest.fixture
def site(tmp_path, issuer, notes):
    return Site(tmp_path, issuer, notes)


@in_both_eras
async def test_one_token_for_each_audience_and_scope_is_fetched_once(site, notes, mode):
    calls = [("notes__read", {}), ("notes__write", {"text": "a"}), ("diary__read", {})]
    with site.serving(notes=site.agent("notes"), diary=site.agent("diary")) as gateway:
        async with over_http(gateway, site.sign_in("ann"), mode) as client:
            for call in calls * 2:
                text_of(await client.call_tool(*call))
    for_calls = [
        ("ann", "notes", "notes:read"),
        ("ann", "notes", "notes:write"),
        ("ann", "diary", "notes:read"),
    ]
    for_the_rest = [("ann", "notes", "notes:list"), ("ann", "diary", "notes:list")]
    assert [site.rights_in(it) for it in notes.received("tools/call")] == for_calls * 2
    rest = [it for it in notes.received() if it["method"] != "tools/call"]
    assert {site.rights_in(it) for it in rest} == set(for_the_rest)
    assert sorted(site.new_exchanges()) == sorted(for_calls + for_the_rest)
    assert site.user_tokens[0] not in json.dumps(notes.received())


@in_both_eras
async def test_two_users_at_once_are_never_mixed(site, notes, mode):
    async def write_as(user):
        async with over_http(gateway, site.sign_in(user), mode) as client:
            calls = [client.call_tool("notes__write", {"text": user}) for _ in range(10)]
            return {text_of(result) for result in await asyncio.gather(*calls)}

    with site.serving(notes=site.agent("notes")) as gateway:
        results = await asyncio.gather(write_as("ann"), write_as("bob"))
    assert results == [{"Wrote ann."}, {"Wrote bob."}]
    assert [site.rights_in(it)[0] for it in notes.received("tools/call")] == notes.written()
    writers = [user for user, _, scope in site.new_exchanges() if scope == "notes:write"]
    assert sorted(writers) == ["ann", "bob"]


async def test_a_token_is_replaced_when_it_expires(site):
    with site.serving(notes=site.agent("brief")) as gateway:
        async with over_http(gateway, site.sign_in("ann"), "auto") as client:
            text_of(await client.call_tool("notes__read"))
            [first] = site.tokens_received("tools/call")
            # `exp` is rounded down to a whole second.
            end = jwt.decode(first, options={"verify_signature": False})["exp"] + 1
            await until(lambda: time.time() > end)
            text_of(await client.call_tool("notes__read"))
    assert site.tokens_received("tools/call")[1] != first
    assert site.new_exchanges().count(("ann", "brief", "notes:read")) == 2


@in_both_eras
async def test_a_scope_that_the_user_lacks_refuses_only_that_call(site, notes, mode):
    with site.serving(notes=site.agent("notes")) as gateway:
        async with over_http(gateway, site.sign_in("reader"), mode) as client:
            text_of(await client.call_tool("notes__read"))
            refused = await client.call_tool("notes__write", {"text": "a"})
    assert refusal_code(refused) == "NOT_ALLOWED" and "invalid_scope" in refused.content[0].text
    assert notes.written() == []


@pytest.mark.parametrize(
    ("user", "settings", "cause"),
    [
        ("suspended", {}, "invalid_request"),
        ("ann", {"client_secret": "another-secret"}, "invalid_client"),
        ("ann", {"audience": "unknown"}, "invalid_target"),
        ("ann", {"url": "http://NOBODY/token"}, "NETWORK_ERROR"),
        (None, {}, "no user's token"),
    ],
)
async def test_after_a_failed_exchange_the_server_gets_nothing(site, notes, user, settings, cause):
    token = site.sign_in(user) if user else "job-token"
    with reserved_address() as nobody:
        settings = {key: value.replace("NOBODY", nobody) for key, value in settings.items()}
        with site.serving(notes=site.agent(**{"audience": "notes"} | settings)) as gateway:
            async with over_http(gateway, token, "auto") as client:
                try:
                    refusal = (await client.call_tool("notes__read")).content[0].text
                except MCPError as error:
                    refusal = str(error)
    assert cause in refusal and token not in refusal
    assert notes.received() == []
