"""The ASGI middleware and the httpx hooks."""

import asyncio
import socket
import threading

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

import reachgate
from apps import mail
from gateway import TOKEN, eventually

send_mail = reachgate.tool(mail.send_mail)


@pytest.fixture
def shop():
    """An agent with a server of its own, which uses a hosted agent and calls itself back."""
    app = FastAPI()
    app.add_middleware(reachgate.ChainMiddleware)

    @app.post("/order")
    def order(to: str):
        try:
            with reachgate.agent("writer", f"Mail {to}."):
                return send_mail(to)
        except reachgate.Refused as refusal:
            return refusal.code

    @app.post("/relay")
    async def relay(to: str):
        async with httpx.AsyncClient(event_hooks=reachgate.async_httpx_hooks()) as http:
            return (
                await http.post(f"{reachgate.url('back')}/order", params={"to": to})
            ).status_code

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", ws="none"))
    threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    eventually(lambda: server.started)
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    server.should_exit = True


def test_a_networked_agent_continues_each_callers_chain(serve, shop, sent):
    routes = {it: {"method": f"POST /{it}", "effect": "delegate"} for it in ["order", "relay"]}
    gateway = serve(f"""
  staff: {{auth: {{token: staff-token}}, starts_tasks: true}}
  guest: {{auth: {{token: guest-token}}, starts_tasks: true}}
  shop: {{url: "{shop}", protocol: http, auth: {{token: shop-token}}, capabilities: {routes}}}
  back: {{url: "{shop}", protocol: http, capabilities: {{order: {{method: POST /order}}}}}}
  writer: {{runs_in: shop}}
  functions: {{runs_in: shop, capabilities: {{send_mail: {{}}}}}}
grants:
  - {{from: staff, allow: "shop/*", onward: "*"}}
  - {{from: guest, allow: "shop/*", onward: writer/message}}
  - {{from: shop, allow: [writer/message, back/order], onward: "*"}}
  - {{from: writer, allow: functions/send_mail}}
""")
    reachgate.configure(url=gateway.url, token="shop-token")

    async def post(origin, route, to):
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {origin}-token"}) as http:
            return (await http.post(f"{gateway.url}/shop/{route}?to={to}", timeout=60)).json()

    async def main():
        calls = [post(origin, "order", f"{origin}{n}") for n in range(5) for origin in origins]
        return await asyncio.gather(*calls, *(post(origin, "relay", "x") for origin in origins))

    origins = ["staff", "guest"]
    *orders, relayed, refused = asyncio.run(main())
    assert orders[1::2] == ["NOT_ALLOWED"] * 5
    assert sent() == [f"staff{n}" for n in range(5)]
    assert (relayed, refused) == (200, 403)


def test_the_hooks_give_the_tokens_to_the_gateway_only(serve):
    gateway, seen = serve("mode: observe"), []

    def answer(request):
        seen.append({"authorization", "reach-chain"} & set(request.headers))
        if "to" in request.url.params:
            return httpx.Response(307, headers={"Location": request.url.params["to"]})
        return httpx.Response(200)

    options = {"transport": httpx.MockTransport(answer), "follow_redirects": True}
    with httpx.Client(event_hooks=reachgate.httpx_hooks(), **options) as http:
        with reachgate.agent("writer"):
            http.get(reachgate.url("wiki"), params={"to": "http://other.example/"})
            http.get(f"http://127.0.0.1:1/{gateway.url}")
            assert seen == [{"authorization", "reach-chain"}, set(), set()]
            call = {"method": "tools/call", "params": {"name": "save"}}
            headers = {"Mcp-Protocol-Version": "2025-11-25"}
            with pytest.raises(reachgate.SetupError, match="mcp_meta"):
                http.post(reachgate.url("notes"), json=call, headers=headers)
            call["params"]["_meta"] = reachgate.mcp_meta({"baggage": "a=b"})
            sent = http.post(reachgate.url("notes"), json=call, headers=headers).request
            assert sent.headers["Authorization"] == f"Bearer {TOKEN}"
        with pytest.raises(reachgate.SetupError, match="outside any agent"):
            http.post(reachgate.url("wiki"))
