"""Has the gateway decide each call of a function tool."""

import copy
import inspect
import json
from dataclasses import dataclass
from functools import partial
from typing import Any

from agents import Agent, FunctionTool, ModelBehaviorError, RunContextWrapper, ToolOutputText
from agents.run_internal import tool_execution
from agents.tool import _FailureHandlingFunctionToolInvoker
from agents.util._approvals import evaluate_function_tool_approval, parse_function_tool_arguments

from .._approvals import answer_hold, awith_approver, hold_to_pause_for
from .._context import Caller, current_caller, setting
from .._decorators import asks_gateway_itself
from .._errors import Held, Refused, refusal_behind
from .._functions import FunctionCall, ResultFormat
from .._hops import Hop
from .._settings import in_campaign
from .._threads import in_thread
from ._mcp import connect_to_chain
from ._run import Decision, in_agent_tool, running


def guarded_copy(tool: FunctionTool, agent: Agent[Any]) -> FunctionTool:
    """A copy, since other agents may share the tool."""
    if connect_to_chain(tool):
        return tool
    copied = copy.copy(tool)
    # The SDK's invoker turns an exception into a message, so the decision goes inside it.
    owner, name = copied, "on_invoke_tool"
    if isinstance(copied.on_invoke_tool, _FailureHandlingFunctionToolInvoker):
        owner, name = copied.on_invoke_tool, "_invoke_tool_impl"  # type: ignore[assignment]
    guarded = _GuardedTool(tool, agent, getattr(owner, name))
    is_function = not (
        tool._is_agent_tool or asks_gateway_itself(getattr(tool, "__wrapped__", guarded.invoke))
    )
    setattr(owner, name, guarded.invoke_function if is_function else guarded.invoke_delegate)
    if is_function and not in_campaign():
        copied.needs_approval = guarded.needs_approval
    elif callable(tool.needs_approval):
        copied.needs_approval = guarded.needs_own_approval
    return copied


@dataclass
class _GuardedTool:
    tool: FunctionTool
    agent: Agent[Any]
    invoke: Any

    async def needs_own_approval(
        self, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        text = json.dumps(arguments)
        own = await evaluate_function_tool_approval(self.tool, context, text, call_id)
        return own.outcome != "invoke"

    async def needs_approval(
        self, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        """Only here can the SDK pause a run, so this is where the call is decided."""
        run, text = running(), json.dumps(arguments)
        hop, key = await run.hop_of(self.agent), self._key(call_id, text)
        if await self.needs_own_approval(context, arguments, call_id):
            if hold := run.unseen_hold(key[1]):
                run.note_hold(call_id, hold)
            return True
        if key in run.decisions or not run.may_pause or hop.task.approver:
            return False
        try:
            decision = self._prepare(hop, context, text)
        except Exception:
            # The same error comes up when the tool is invoked, where the model is told of it.
            return False
        try:
            await decision.call.admit()
        except Refused as refusal:
            if isinstance(refusal, Held) and (hold := await hold_to_pause_for(refusal, hop.task)):
                run.note_hold(call_id, hold)
                return True
            decision.refusal = refusal
        if run.decisions.setdefault(key, decision) is not decision:
            await in_thread(decision.call.cancel)
        return False

    async def invoke_function(self, context: Any, text: str) -> Any:
        run, call_id = running(), context.tool_call_id
        hop, key = await run.hop_of(self.agent), self._key(call_id, text)
        try:
            decision = run.decisions.pop(key, None) or self._prepare(hop, context, text)
            if decision.refusal is not None:
                return str(decision.refusal)
            # The SDK invokes an interrupted call only once the app has approved it. An earlier
            # `always_approve`, or an answer to the tool's own question, is not in `asked`.
            if call_id in run.asked:
                run.asked.discard(call_id)
                await _approve_if_held(decision.call, hop)
            if decision.prepared is not None:
                # The function gets these very objects, and the text is not validated again.
                decision.prepared.arguments = text
                context._function_tool_arguments = decision.prepared
            return await decision.call.arun(partial(self.invoke, context, text))
        except Refused as refusal:
            if (
                self.tool.needs_approval
                and isinstance(refusal, Held)
                and (hold := await hold_to_pause_for(refusal, hop.task))
            ):
                run.note_unseen_hold(key[1], hold)
            return str(refusal)

    async def invoke_delegate(self, context: Any, text: str) -> Any:
        hop, is_agent = await running().hop_of(self.agent), self.tool._is_agent_tool
        try:
            with setting(current_caller, Caller(hop)), setting(in_agent_tool, is_agent):
                return await awith_approver(partial(self.invoke, context, text), hop.task)
        except Exception as error:
            # By default, the SDK would hide from the model why the call failed.
            if (refusal := refusal_behind(error)) is None:
                raise
            return str(refusal)

    def _key(self, call_id: str, text: str) -> tuple[str, str]:
        """A model can give two calls the same id, and a decision must not pass to the other."""
        return call_id, f"{self.tool.qualified_name} {json.dumps(self._parse(text))}"

    def _parse(self, text: str) -> Any:
        try:
            return json.loads(text or "{}")
        except ValueError:
            raise ModelBehaviorError(f"Invalid JSON input for tool {self.tool.name}") from None

    def _prepare(self, hop: Hop, context: object, text: str) -> Decision:
        schema, prepared = self.tool.params_json_schema, None
        if prepare := getattr(self.invoke, "__agents_prepare_arguments__", None):
            # `prepare` skips the app's own validators, and its `owner` does not.
            prepared = prepare(text, self.tool.name).owner(text, self.tool.name)
            signature = inspect.signature(self.tool.__wrapped__)
            shown = [it for it in signature.parameters.values() if it.name in schema["properties"]]
            bound = signature.replace(parameters=shown).bind(*prepared.args, **prepared.kwargs)
            arguments: Any = bound.arguments
        else:
            arguments = self._parse(text)
        code = [getattr(self.tool, "__wrapped__", self.invoke), context]
        call = FunctionCall(
            hop, self.tool.qualified_name, arguments, schema, results=_RESULTS, code=code
        )
        return Decision(call, prepared)


def run_malformed_calls_unasked() -> None:
    """Keeps the SDK from pausing for a call only because guarding gave its tool `needs_approval`.

    The SDK asks a person about any call of such a tool whose arguments are empty or not JSON.
    """
    vars(tool_execution)["evaluate_function_tool_approval"] = _evaluate_approval


async def _evaluate_approval(tool: Any, context: Any, text: str, *args: Any, **options: Any) -> Any:
    approval = await evaluate_function_tool_approval(tool, context, text, *args, **options)
    guarded = getattr(tool.needs_approval, "__self__", None)
    if (
        isinstance(guarded, _GuardedTool)
        and guarded.tool.needs_approval is False
        and parse_function_tool_arguments(text) is None
    ):
        approval.outcome = "invoke"
    return approval


async def _approve_if_held(call: FunctionCall, hop: Hop) -> None:
    try:
        await call.admit()
    except Held as held:
        await in_thread(partial(answer_hold, held.approval, hop.task, approved=True))


class _ToolResults(ResultFormat):
    def read(self, result: Any) -> Any:
        match result:
            case ToolOutputText(text=text) | {"type": "text", "text": str(text)}:
                return text
        return result

    def replace(self, result: Any, value: Any) -> Any:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


_RESULTS = _ToolResults()
