"""Finds the agents and tools of a compiled graph, and makes each run of an agent a hop."""

from collections.abc import AsyncGenerator, Callable, Collection, Generator, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables import RunnableBinding, RunnableLambda
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.pregel.protocol import PregelProtocol

from .._context import aiterate_in, iterate_in
from .._errors import SetupError, unguarded
from .._hops import astart, start
from .._introspection import closure_of, intercept, is_intercepted, referenced_by
from .._names import check_distinct
from .._threads import in_background, in_thread
from ._holds import count_tool_calls
from ._run import AgentSpec, GraphRun
from ._tools import functions_of, guard_tools

G = TypeVar("G", bound=Pregel[Any, Any, Any, Any])

_UNNAMED = "LangGraph"
_PARTS = (PregelProtocol, ToolNode, BaseTool, RunnableBinding, RunnableLambda)


def guard(
    graph: G,
    name: str | None = None,
    *,
    request: Callable[[Any], str] | None = None,
    allow_unguarded: Collection[str] = (),
) -> G:
    """Guards a compiled graph in place, with the tools and sub-agents that it uses, and returns it.

    Args:
        graph: What `create_agent` or `StateGraph.compile` returned.
        name: The agent's name at the gateway. The default is the graph's own, or else `agent`.
        request: Picks the user's words from the graph's input, if that has no `messages`.
        allow_unguarded: The provider's tools and the remote graphs that may run undecided.
    """
    if not isinstance(graph, Pregel):
        raise SetupError("`guard` takes a compiled graph: call `compile()` first")
    search = _Search(allow_unguarded)
    search.add_graph(graph, name or _name_of(graph, "agent"), request)
    check_distinct(spec.name for _, spec in search.graphs)
    # Only now, so that an error leaves no graph looking guarded.
    guard_tools(search.tools)
    for node in search.tool_nodes:
        intercept(node, _parse_input=count_tool_calls)
    for found, spec in search.graphs:
        marks = {"__reachgate_agent__": spec.name}
        intercept(found, marks, stream=partial(_stream, spec), astream=partial(_astream, spec))
    return graph


class _Search:
    def __init__(self, allowed: Collection[str]) -> None:
        self.graphs: list[tuple[Any, AgentSpec]] = []
        self.tools: list[BaseTool] = []
        self.tool_nodes: list[ToolNode] = []
        self._allowed = allowed
        self._seen: dict[int, object] = {}

    def add_graph(self, graph: Any, name: str, request: Callable[[Any], str] | None) -> None:
        self._seen[id(graph)] = graph
        if is_intercepted(graph):
            return
        spec = AgentSpec(name, request, {})
        self.graphs.append((graph, spec))
        for key, node in graph.nodes.items():
            self._check_provider_tools(name, node.bound)
            agents = set(self._add(key, node.bound))
            if len(agents) == 1:
                spec.nodes[key] = agents.pop()

    def _add(self, variable: str, part: Any) -> Iterator[str]:
        """Yields the agents that `part` runs itself, and not those that its tools run."""
        if isinstance(part, Pregel):
            if id(part) not in self._seen:
                self.add_graph(part, _name_of(part, variable), None)
            yield self._name_at_gateway(part)
        elif isinstance(part, PregelProtocol):
            if (name := _name_of(part, variable)) not in self._allowed:
                raise unguarded(f"the graph `{name}` runs in another process", name)
        elif isinstance(part, RunnableBinding):
            self._check_tool_specs(variable, part.kwargs.get("tools") or ())
            yield from self._add(variable, part.bound)
        elif id(part) not in self._seen:
            self._seen[id(part)] = part
            yield from self._add_code(variable, part)

    def _add_code(self, variable: str, part: Any) -> Iterator[str]:
        if isinstance(part, ToolNode):
            self.tool_nodes.append(part)
            for tool in part.tools_by_name.values():
                list(self._add(tool.name, tool))
        elif isinstance(part, BaseTool):
            self.tools.append(part)
            for function in functions_of(part):
                for name, found in referenced_by(function, PregelProtocol):
                    list(self._add(name, found))
        else:
            for step in getattr(part, "steps", ()):
                yield from self._add(variable, step)
            function = getattr(part, "func", None) or getattr(part, "afunc", None)
            for name, found in referenced_by(function, _PARTS):
                yield from self._add(name, found)

    def _name_at_gateway(self, graph: Any) -> str:
        if is_intercepted(graph):
            return str(graph.__reachgate_agent__)
        return next(spec.name for found, spec in self.graphs if found is graph)

    def _check_provider_tools(self, agent: str, node: Any) -> None:
        """`create_agent` keeps the tools that it gives to the model only in this variable."""
        if cell := closure_of(getattr(node, "func", None)).get("default_tools"):
            self._check_tool_specs(agent, cell.cell_contents)

    def _check_tool_specs(self, owner: str, specs: Any) -> None:
        for spec in specs:
            if not isinstance(spec, dict):
                continue
            kind = spec.get("type") or ("function" if "name" in spec else next(iter(spec), ""))
            name = spec.get("name") or kind
            is_local = kind in ("function", "custom", "function_declarations")
            if not is_local and name not in self._allowed:
                raise unguarded(f"`{owner}` has the tool `{name}`, which the provider runs", name)


def _name_of(graph: Any, fallback: str) -> str:
    return fallback if graph.name in (None, _UNNAMED) else str(graph.name)


def _stream(
    spec: AgentSpec, graph: Any, stream: Any, input: Any, config: Any = None, **options: Any
) -> Generator[Any, None, None]:
    run = GraphRun(spec, graph, input, config)
    run.begin(run.take_hand_over() or start(run.path(), run.text(), run.thread()))
    try:
        yield from iterate_in(run.scope, stream(input, config, **options))
    except BaseException as error:
        run.end(error)
        raise
    run.end(None)


async def _astream(
    spec: AgentSpec, graph: Any, stream: Any, input: Any, config: Any = None, **options: Any
) -> AsyncGenerator[Any, None]:
    run = GraphRun(spec, graph, input, config)
    run.begin(run.take_hand_over() or await astart(run.path(), run.text(), run.thread()))
    try:
        async with aclosing(aiterate_in(run.scope, stream(input, config, **options))) as chunks:
            async for chunk in chunks:
                yield chunk
    except GeneratorExit as error:
        in_background(partial(run.end, error))
        raise
    except BaseException as error:
        await in_thread(partial(run.end, error))
        raise
    await in_thread(partial(run.end, None))
