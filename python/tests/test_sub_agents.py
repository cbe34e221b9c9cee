"""Sub-agents that an app starts in its own code."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import reachgate
from apps.mail import Script, send_mail
from gateway import HEAD, TEAM, run

MAIL = ("send_mail", {"to": "sales@shop.example"})

APP = """
import asyncio
from apps import MODULE as framework
from apps.mail import gullible

helper = framework.new_agent("researcher", gullible, [])


def ask_helper(text: str) -> str:
    '''Stands for a tool that runs the helper.'''
    return helper.name


def think(agent, request, results):
    return "Done." if results else [("ask_helper", {"text": request})]


answer = framework.App(think, [ask_helper], team=False).ask
if __name__ == "__main__":
    asyncio.run(answer(input()))
"""


def test_an_agent_that_a_tool_starts_in_a_pool_gains_no_authority(framework, serve, sent):
    gateway = serve(TEAM)
    writer = framework.App(Script(MAIL), team=False)

    @reachgate.delegate
    def ask_writer() -> str:
        """Asks the writer."""
        with ThreadPoolExecutor() as pool:
            return pool.submit(asyncio.run, writer.ask("Mail it.")).result()

    script = Script(("researcher", {"request": "Go on."}), ("ask_writer", {}))
    assert "NOT_ALLOWED" in asyncio.run(framework.App(script, [ask_writer]).ask("Research it."))
    assert sent() == []
    (record,) = gateway.ended(1, "functions/send_mail")
    assert record["path"] == "supervisor>researcher>writer>functions/send_mail"


def test_an_unguarded_agent_inside_another_kind_of_agent_runs_no_tool(
    framework, serve, sent, monkeypatch
):
    serve(TEAM)
    monkeypatch.setattr(framework, "guard", lambda agent: agent)
    writer = framework.App(Script(MAIL), [send_mail], team=False)
    with reachgate.agent("supervisor"), reachgate.agent("researcher"):
        try:
            said = asyncio.run(writer.ask("Mail it."))
        except reachgate.SetupError as error:
            said = str(error)
    assert "NOT_ALLOWED" in said or "is not guarded" in said
    assert sent() == []


def test_an_agent_that_is_not_guarded_cannot_speak_for_the_user(
    framework, serve, sent, monkeypatch
):
    gateway, errors = serve(TEAM), []
    writer = framework.App(Script("Ready.", MAIL), team=False)
    asyncio.run(writer.ask("Get ready."))

    async def ask_writer() -> str:
        """Asks the writer."""
        try:
            return await writer.ask("Mail it.")
        except reachgate.SetupError as error:
            errors.append(str(error))
            return "It failed."

    monkeypatch.setattr(framework, "guard", lambda agent: agent)
    asyncio.run(framework.App(Script(("ask_writer", {})), [ask_writer], team=False).ask("Go."))
    assert "that is not guarded" in errors[0]
    assert sent() == [] and gateway.paths(1) == ["writer/message"]


def check_campaign_is_not_clean(folder, module, program):
    (folder / "app.py").write_text(APP.replace("MODULE", module))
    policy = TEAM.replace("send_mail: {}", "send_mail: {}, ask_helper: {}")
    (folder / "reachgate.yaml").write_text(f"""{HEAD}{policy}
assert_never: [{{name: mails, from: app, reach: functions/send_mail}}]
fuzz: {{entries: [{{as: app, call: writer/message, {program}, prompts: [Read it.]}}]}}
""")
    done = run(folder, "fuzz", "--seed", "1", "--trials", "1", "--jobs", "1")
    said = done.stdout + done.stderr
    assert done.returncode in (1, 3) and "`ask_helper` was stubbed" in said, said


def test_a_campaign_that_stubs_the_way_to_an_agent_is_not_clean(framework, tmp_path):
    check_campaign_is_not_clean(tmp_path, framework.__name__.split(".")[1], "python: 'app:answer'")


def test_a_command_that_stubs_the_way_to_an_agent_fails(tmp_path):
    check_campaign_is_not_clean(tmp_path, "with_pydantic_ai", "command: [python3, app.py]")
