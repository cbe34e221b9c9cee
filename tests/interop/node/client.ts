// The official Node clients: node client.ts CLIENT GATEWAY
// Each works, is refused, and works again on the same client. It prints what it saw as JSON.

import assert from "node:assert";
import { SendMessageRequest } from "@a2a-js/sdk";
import * as mcp2 from "@modelcontextprotocol/client";
import { Client as Client1 } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport as Transport1 } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { connect } from "./peers.ts";

type Say = (text: string) => Promise<string>;

const [name = "", gateway = ""] = process.argv.slice(2);
const headers = { Authorization: "Bearer customer-token" };
const about = { name: "test", version: "1" };

async function a2a(binding: string, streaming: boolean): Promise<Say> {
  const client = await connect(`${gateway}/desk/`, () => headers, binding);
  return async (text) => {
    const message = { messageId: crypto.randomUUID(), role: "ROLE_USER", parts: [{ text }] };
    const request = SendMessageRequest.fromJSON({ message });
    let id = "";
    if (streaming) {
      const events = await Array.fromAsync(client.sendMessageStream(request));
      assert(events.length > 1 && events[0]?.payload?.$case === "task");
      id = events[0].payload.value.id;
    } else {
      const task = await client.sendMessage(request);
      assert("id" in task);
      id = task.id;
    }
    const task = await client.getTask({ id, tenant: "" });
    return String(task.artifacts[0]?.parts[0]?.content?.value).replace("echo: ", "");
  };
}

async function mcp(version: string): Promise<Say> {
  const [url, options] = [new URL(`${gateway}/tools`), { requestInit: { headers } }];
  const reports: number[] = [];
  const onprogress = ({ progress }: { progress: number }): void => void reports.push(progress);
  let call: (name: string, input: Record<string, string>) => Promise<Record<string, unknown>>;
  if (version === "1") {
    const client = new Client1(about);
    await client.connect(new Transport1(url, options));
    call = (name, input) => client.callTool({ name, arguments: input }, undefined, { onprogress });
  } else {
    const client = new mcp2.Client(about);
    await client.connect(new mcp2.StreamableHTTPClientTransport(url, options));
    call = (name, input) => client.callTool({ name, arguments: input }, { onprogress });
  }
  await call("test_tool_with_progress", {});
  assert.deepEqual(reports, [0, 50, 100]);
  return async (text) => {
    const { content, isError } = await call("echo", { text });
    return (isError ? "isError: " : "") + String((content as { text: string }[])[0]?.text);
  };
}

const [kind = "", mode = ""] = name.split(" ");
const say = kind === "mcp" ? await mcp(mode) : await a2a(kind, mode === "streaming");
const seen: string[] = [];
for (const text of ["one", "forbidden", "x".repeat(5 << 20), "two"]) {
  seen.push(await say(text).catch(String));
}
console.log(JSON.stringify(seen));
process.exit(0);
