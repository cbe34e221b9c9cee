"""One app in each of the four frameworks, on a model that needs no network.

Each `with_*` module has `App(think, tools, team, mcp)`. With `team`, a supervisor uses a researcher
and a writer as tools, and both of those have all the tools. Without it, the writer works alone.
`App.ask` gives `person` each held call that the framework asks about in its own way.
"""
