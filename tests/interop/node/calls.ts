// Makes tool calls with the official client of a revision: node calls.ts REVISION ENTRY CALLS
// ENTRY is JSON with a `url` and a `token`, or with a command. It prints what it saw as JSON.

import assert from "node:assert";
import * as mcp2 from "@modelcontextprotocol/client";
import { StdioClientTransport as Stdio2 } from "@modelcontextprotocol/client/stdio";
import { Client as Client1 } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport as Stdio1 } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport as Http1 } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import type { Transport } from "@modelcontextprotocol/sdk/shared/transport.js";

type Entry = { url: string; token: string } | { command: string; args: string[] };

const [wanted, entryText = "", callsText = ""] = process.argv.slice(2);
const entry: Entry = JSON.parse(entryText);
const calls: [string, Record<string, unknown>][] = JSON.parse(callsText);
const about = { name: "test", version: "1" };
const bearer = (token: string) => ({
  requestInit: { headers: { Authorization: `Bearer ${token}` } },
});

async function connect1(): Promise<[Client1, string | undefined]> {
  const client = new Client1(about);
  const transport: Transport =
    "url" in entry ? new Http1(new URL(entry.url), bearer(entry.token)) : new Stdio1(entry);
  // This client tells only its transport which revision was agreed.
  let revision: string | undefined;
  const tell = transport.setProtocolVersion?.bind(transport);
  transport.setProtocolVersion = (agreed) => {
    revision = agreed;
    tell?.(agreed);
  };
  await client.connect(transport);
  return [client, revision];
}

async function connect2(): Promise<[mcp2.Client, string | undefined]> {
  const client = new mcp2.Client(about, { versionNegotiation: { mode: "auto" } });
  await client.connect(
    "url" in entry
      ? new mcp2.StreamableHTTPClientTransport(new URL(entry.url), bearer(entry.token))
      : new Stdio2(entry),
  );
  return [client, client.getNegotiatedProtocolVersion()];
}

const [client, revision] = await (wanted === "2026-07-28" ? connect2() : connect1());
const tools = (await client.listTools()).tools.map(({ name }) => name);
const results: unknown[] = [];
for (const [name, input] of calls) {
  const { content, isError } = await client.callTool({ name, arguments: input });
  assert(!isError, JSON.stringify(content));
  results.push((content as { text: string }[])[0]?.text);
}
await client.close();
console.log(JSON.stringify({ revision, tools, results }));
