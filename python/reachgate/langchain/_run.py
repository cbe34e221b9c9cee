"""One run of one guarded graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from .._calls import ABSENT
from .._context import Caller, carried, current_caller, current_task, setting
from .._errors import SetupError
from .._hops import Hop
from .._names import agent_name
from ._messages import messages_in, recorded_path, user_text


@dataclass
class AgentSpec:
    name: str
    request: Callable[[Any], str] | None
    # The agent that each node runs, for the nodes that run exactly one.
    nodes: dict[str, str]


@dataclass
class ToolStart:
    """A guarded tool that is starting or running."""

    tool: Any
    tool_call_id: str | None
    has_begun: bool = False


current_run: ContextVar[GraphRun | None] = carried("graph")
current_tool: ContextVar[ToolStart | None] = carried("tool")
# Whether the running node has just one tool call. LangGraph repeats a whole node when it resumes.
is_only_call: ContextVar[bool] = ContextVar("reachgate.is_only_call", default=False)


class GraphRun:
    hop: Hop

    def __init__(self, spec: AgentSpec, graph: Any, input: Any, config: Any) -> None:
        self.spec = spec
        self.output: Any = None
        self.run_id: UUID | None = None
        # The hops that tools have opened for nodes which have not started yet.
        self.hand_overs: list[Hop] = []
        self._input = input
        self._configurable: dict[str, Any] = {}
        for each in (var_child_runnable_config.get(), graph.config, config):
            self._configurable |= (each or {}).get("configurable") or {}
        outer, caller = current_run.get(), current_caller.get()
        is_in_graph = "__pregel_task_id" in self._configurable
        if caller is None and is_in_graph and current_task.get().request is None:
            raise SetupError(
                f"`{spec.name}` was started by a graph that is not guarded, so its input would "
                "count as the user's words. Pass that graph to `guard`."
            )
        in_tool = current_tool.get() is not None
        # The graph in which this one is a node.
        self.parent = outer if outer and not in_tool and caller is outer._caller else None
        self.may_pause: bool = outer is None or (
            outer.may_pause and (not in_tool or is_only_call.get())
        )

    def text(self) -> str:
        if self.spec.request is None or self._input is None or hasattr(self._input, "resume"):
            return user_text(self._input)
        return self.spec.request(self._input)

    def thread(self) -> object:
        return self._configurable.get("thread_id")

    def path(self) -> list[str]:
        name = agent_name(self.spec.name)
        return (self.parent and recorded_path(self._input, name)) or [name]

    def take_hand_over(self) -> Hop | None:
        waiting = self.parent.hand_overs if self.parent else []
        for hop in list(waiting):
            if hop.agent == agent_name(self.spec.name):
                try:
                    waiting.remove(hop)
                except ValueError:
                    continue
                return hop
        return None

    def begin(self, hop: Hop) -> None:
        self.hop = hop
        self._caller: Caller = Caller(hop)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with (
            setting(current_caller, self._caller),
            setting(current_run, self),
            setting(current_tool, None),
            setting(is_only_call, False),
        ):
            yield

    def end(self, error: BaseException | None) -> None:
        while self.hand_overs:
            self.hand_overs.pop().release()
        if isinstance(error, GraphBubbleUp):
            return self.hop.release()
        if error is not None:
            return self.hop.fail(error)
        last = next(reversed(messages_in(self.output)), None)
        if not isinstance(last, BaseMessage):
            self.hop.finish(self.output)
        elif (replacement := self.hop.finish(str(last.text))) is not ABSENT:
            last.content = replacement


class _Observer(BaseCallbackHandler):
    """Sees a graph's output, and stops each tool that `guard` did not find."""

    raise_error = True
    run_inline = True

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **_: Any) -> None:
        if (run := current_run.get()) and run.run_id is None:
            run.run_id = run_id

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        if (run := current_run.get()) and run.run_id == run_id:
            run.output = outputs

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        # The consumer of a stream has this text before the run ends.
        if run := current_run.get():
            run.hop.note_answer([each.text for group in response.generations for each in group])

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **details: Any) -> None:
        start, caller = current_tool.get(), current_caller.get()
        if caller is None or (start is not None and not start.has_begun):
            return
        is_library = caller.function is not None or current_run.get() is None
        # A decided function may use a tool as a library, but may not let a model call one.
        if is_library and details.get("tool_call_id") is None:
            return
        raise SetupError(
            f"the tool `{serialized.get('name')}` is not guarded, because `guard` could not find "
            "it in the graph. Pass its agent to `guard`, or the tool to `guard_tools`."
        )


_OBSERVER = _Observer()
# Always set, since an agent of another framework can start a graph too.
_observer: ContextVar[BaseCallbackHandler | None] = ContextVar(
    "reachgate.observer", default=_OBSERVER
)
register_configure_hook(_observer, inheritable=True)
