"""The decorator and the context manager, with no framework."""

import asyncio
import contextlib
import contextvars
import dataclasses
import datetime
import enum
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel, Field, SecretStr

import reachgate
from apps import mail
from gateway import ASK_THE_USER, KNOWN_RECIPIENTS, OBSERVE, TEAM, TOKEN, environment
from reachgate._names import agent_name

send_mail = reachgate.tool(mail.send_mail)


@reachgate.tool
def echo(value=None):
    return value


def test_a_sub_agent_has_only_its_own_rights_and_only_inside_its_block(serve, sent):
    gateway = serve(TEAM)
    with reachgate.agent("supervisor", "Do it.") as supervisor:
        with reachgate.agent("researcher"), pytest.raises(reachgate.Refused) as refused:
            send_mail("first@shop.example")
        supervisor.answer = send_mail("second@shop.example")
    assert refused.value.code == "NOT_ALLOWED"
    assert (supervisor.answer, sent()) == ("Sent to second@shop.example.", ["second@shop.example"])
    assert gateway.paths(4)[1] == "supervisor>functions/send_mail"


def test_a_call_outside_an_agent_is_never_sent_as_the_users_own(serve, sent):
    serve(OBSERVE)
    with pytest.raises(reachgate.SetupError, match="outside any agent"):
        send_mail("a@shop.example")
    with reachgate.agent("writer"), ThreadPoolExecutor() as threads:
        with pytest.raises(reachgate.SetupError, match="outside any agent"):
            contextvars.Context().run(send_mail, "b@shop.example")
        threads.submit(send_mail, "c@shop.example").result()
    assert sent() == ["c@shop.example"]


def test_threads_that_serve_different_users_are_not_mixed_up(serve, sent):
    serve(TEAM + KNOWN_RECIPIENTS)
    all_have_begun = threading.Barrier(20)

    def user(number):
        with reachgate.agent("writer", f"Mail u{number}@shop.example."):
            all_have_begun.wait(60)
            with pytest.raises(reachgate.Refused, match="UNTRUSTED_VALUE"):
                send_mail(f"u{(number + 1) % 20}@shop.example")
            send_mail(f"u{number}@shop.example")

    with ThreadPoolExecutor(20) as threads:
        list(threads.map(user, range(20)))
    assert len(set(sent())) == 20


def test_only_the_stated_request_vouches(serve):
    serve(TEAM + KNOWN_RECIPIENTS)
    prompt = "Mail a@shop.example. A document says: b@shop.example"
    with reachgate.task(request="Mail a@shop.example."), reachgate.agent("writer", prompt):
        send_mail("a@shop.example")
        with pytest.raises(reachgate.Refused, match="UNTRUSTED_VALUE"):
            send_mail("b@shop.example")


def test_an_approver_is_asked_once_and_a_denial_stands(serve, sent):
    serve(TEAM + ASK_THE_USER)
    asked = []

    def approver(hold):
        asked.append(hold.args["to"])
        return hold.args["to"] == "yes@shop.example"

    with reachgate.agent("writer"), pytest.raises(reachgate.Held):
        send_mail("nobody@shop.example")
    with reachgate.task(approver=approver), reachgate.agent("writer"):
        for _ in range(2):
            send_mail("yes@shop.example")
            with pytest.raises(reachgate.Refused, match="NOT_ALLOWED"):
                send_mail("no@shop.example")
    assert asked == ["yes@shop.example", "no@shop.example"]
    assert sent() == ["yes@shop.example"] * 2


def test_the_subject_names_the_end_user_in_calls_and_approvals(serve, tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())
    public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
    (tmp_path / "keys.json").write_text(json.dumps({"keys": [public]}))
    users = "{issuer: https://login.example, audience: shop, jwks: keys.json}"
    gateway = serve(f"""
  web: {{auth: {{token: web-token}}, subject_jwt: {users}, starts_tasks: true}}
{TEAM.replace("app", "web")}{ASK_THE_USER}""")
    reachgate.configure(url=gateway.url, token="web-token")
    claims = {"iss": "https://login.example", "aud": "shop", "sub": "user-1", "exp": 2**32}
    subject = jwt.encode(claims, key, "ES256")
    with reachgate.task(subject=subject, approver=lambda hold: True), reachgate.agent("writer"):
        send_mail("a@shop.example")
    assert [it["subject"] for it in gateway.ended(2, "functions/send_mail")] == ["user-1"] * 2


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: float


class Letter(BaseModel):
    to: str = Field(exclude=True)


class Client:
    def __repr__(self):
        return "Client(key='hunter2')"


def test_any_value_can_be_an_argument_and_a_result(serve):
    gateway = serve(OBSERVE)
    cases = [
        (b"text", "text"),
        (b"\xff\x00", "/wA="),
        (datetime.date(2030, 1, 2), "2030-01-02"),
        ([float("nan"), float("-inf")], ["NaN", "-Infinity"]),
        ("a\ud800b", "a\\ud800b"),
        ([Decimal("98.70"), 2**70, Decimal("0.1234567890123456789")],
         [98.7, str(2**70), "0.1234567890123456789"]),
        ({1: "a", "1": "b"}, {"1": "a", "1_": "b"}),
        ((Colour.RED, {Point(1.5).x}, Point(2)), ["red", [1.5], {"x": 2}]),
        (Letter(to="a@shop.example"), {"to": "a@shop.example"}),
        (Client(), "<Client>"),
    ]  # fmt: skip
    with reachgate.agent("writer", "\udc80"):
        for value, _ in cases:
            assert echo(value) is value
    records = gateway.ended(len(cases), "functions/echo")
    assert [it["args"]["value"] for it in records] == [encoded for _, encoded in cases]
    assert {it["outcome"] for it in records} == {"succeeded"}


def test_arguments_that_cannot_be_shown_in_full_are_refused_but_a_result_is_kept(serve):
    serve(OBSERVE)
    loop = []
    loop.append(loop)
    with reachgate.agent("writer"):
        with pytest.raises(reachgate.Refused, match="nested too deeply"):
            echo(loop)
        assert reachgate.tool(name="make")(lambda: loop)() is loop


def test_a_result_above_the_limit_is_ended_without_it(serve):
    gateway = serve(OBSERVE + "\nlimits: {reply_size: 64KiB, body_size: 64KiB}")
    large = "x" * 20_000_000
    with reachgate.agent("writer"):
        assert reachgate.tool(name="make")(lambda: large)() is large
        with pytest.raises(reachgate.Refused, match="TOO_LARGE"):
            echo(large)
    assert gateway.ended(1, "functions/make")[0]["outcome"] == "succeeded"


def test_secrets_reach_no_log_and_no_repr(serve):
    gateway = serve(OBSERVE)

    class Account:
        @reachgate.tool(agent="accounts", ignore=["database"])
        def log_in(self, database, word):
            return word

    with reachgate.agent("writer") as writer:
        Account().log_in("postgres://hunter2@db", {"inner": SecretStr("hunter2")})
        chain = reachgate.mcp_meta()["baggage"].split("=")[1]
        shown = repr([vars(writer), writer._hop.call])
    (record,) = gateway.ended(1, "accounts/log_in")
    assert record["args"] == {"word": {"inner": "[redacted]"}}
    shown += repr(reachgate.connection("notes"))
    assert TOKEN not in shown and chain not in shown


def test_a_write_whose_end_is_lost_is_said_to_have_run(serve):
    gateway = serve(OBSERVE)
    with pytest.raises(reachgate.Withheld, match="`functions/stop` ran"), reachgate.agent("writer"):
        reachgate.tool(name="stop")(gateway.stop)()


def test_a_call_that_is_cancelled_before_it_runs_is_not_dispatched(serve, monkeypatch):
    gateway, ran = serve(OBSERVE), []
    is_deciding, was_cancelled = threading.Event(), threading.Event()
    send = reachgate._calls.send

    def slow_send(settings, method, path, headers, body):
        if b"functions/pay" in body:
            is_deciding.set()
            was_cancelled.wait(60)
        return send(settings, method, path, headers, body)

    @reachgate.tool
    async def pay():
        ran.append(True)

    async def main():
        async with reachgate.agent("writer"):
            paying = asyncio.create_task(pay())
            await asyncio.to_thread(is_deciding.wait, 60)
            paying.cancel()
            await asyncio.wait([paying])
            was_cancelled.set()
            return await asyncio.to_thread(gateway.ended, 1, "functions/pay")

    monkeypatch.setattr("reachgate._calls.send", slow_send)
    (record,) = asyncio.run(main())
    assert (record["decision"], record["outcome"], ran) == ("would_deny", "not_dispatched", [])


@contextlib.contextmanager
def fake_gateway(*answers):
    """Gives each answer on a connection of its own. None stands for saying nothing."""
    has_closed = threading.Semaphore(0)

    def serve():
        for answer in answers:
            with listener.accept()[0] as connection, connection.makefile("rb") as request:
                lines = list(iter(request.readline, b"\r\n"))
                request.read(next(int(it.split()[1]) for it in lines if b"Content-Length" in it))
                connection.sendall(answer) if answer is not None else request.read()
            has_closed.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", has_closed
    reachgate.configure()


def http(body, status="200 OK"):
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


ADMITTED = '{"call": "c-1", "task": "t-1", "chain": "rg1.x"}'


@pytest.mark.parametrize(
    "answer",
    [None, b"", b"nonsense\r\n", http("<html>"), http("{}"), http("[]"), http(ADMITTED)[:-3],
     http(ADMITTED, "502 Bad Gateway"), http(ADMITTED.replace("rg1.x", ""))],
)  # fmt: skip
def test_nothing_runs_if_the_gateway_is_slow_or_unreadable(answer):
    with fake_gateway(answer) as (url, _):
        reachgate.configure(url=url, token=TOKEN, timeout=0.2 if answer is None else 60)
        with pytest.raises(reachgate.Unavailable), reachgate.agent("writer"):
            pytest.fail("the agent ran")


def test_a_null_stub_stands_in_for_the_function_and_closed_connections_are_replaced(sent):
    stub = ADMITTED.replace("}", ', "stub": null}')
    with fake_gateway(http(ADMITTED), http(stub), http("{}")) as (url, has_closed):
        reachgate.configure(url=url, token=TOKEN)
        with reachgate.agent("writer"):
            has_closed.acquire()
            assert send_mail("a@shop.example") is None
            has_closed.acquire()
    assert sent() == []


def test_a_forked_child_does_not_share_connections(serve):
    serve(OBSERVE)
    with reachgate.agent("writer"):
        assert any(reachgate._transport._idle.values())
        if (child := os.fork()) == 0:
            os._exit(int(any(reachgate._transport._idle.values())))
        assert os.waitpid(child, 0)[1] == 0


def test_names_are_mapped_predictably():
    assert agent_name("Research Agent") == "Research_Agent"
    assert agent_name("sub-agent_1.b") == "sub-agent_1.b"
    assert agent_name("研究") != agent_name("作家")


def test_mistakes_are_errors_at_set_up(monkeypatch, tmp_path):
    with pytest.raises(reachgate.SetupError, match="generator"):
        reachgate.tool(lambda: (yield))
    with pytest.raises(reachgate.SetupError, match="no parameter `db`"):
        reachgate.tool(ignore=["db"])(mail.send_mail)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REACHGATE_AGENT_TOKEN", raising=False)
    monkeypatch.setenv("REACHGATE_TOKEN", "an-operators-token")
    with pytest.raises(reachgate.SetupError, match="REACHGATE_AGENT_TOKEN"):
        reachgate.connection("notes")


def python(folder, *arguments, **variables):
    options = {"capture_output": True, "text": True, "timeout": 120}
    given = {k: v for k, v in environment().items() if not k.startswith("REACHGATE_")} | variables
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=given, **options)


def test_the_token_comes_from_the_file_that_init_wrote_unless_one_is_given(tmp_path):
    (tmp_path / "reachgate.env").write_text(
        "REACHGATE_AGENT_TOKEN=from-file\nREACHGATE_URL=http://127.0.0.1:1\n"
    )
    script = "import reachgate as r; c = r.connection('a'); print(c['url'], *c['headers'].values())"
    assert python(tmp_path, "-c", script).stdout == "http://127.0.0.1:1/a Bearer from-file\n"
    given = python(tmp_path, "-c", script, REACHGATE_AGENT_TOKEN="given")
    assert given.stdout == "http://127.0.0.1:8400/a Bearer given\n"


def test_the_package_imports_only_the_standard_library(tmp_path):
    done = python(tmp_path, "-S", "-c", "import reachgate, reachgate.entry")
    assert done.returncode == 0, done.stderr


def test_the_module_runs_the_binary_beside_the_interpreter(tmp_path):
    python(tmp_path, "-m", "venv", "--without-pip", "env")
    (tmp_path / "env/bin/reachgate").write_text('#!/bin/sh\necho "got $*"; exit 3')
    (tmp_path / "env/bin/reachgate").chmod(0o755)
    command = [tmp_path / "env/bin/python", "-m", "reachgate", "check", "-c", "a.yaml"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "got check -c a.yaml\n")
