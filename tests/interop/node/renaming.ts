// Lets the conformance suite, whose names are fixed, use one agent's tools and prompts at the single
// endpoint: node renaming.ts ENDPOINT AGENT
// It adds `AGENT__` to the name in a request, and takes it off in lists. It prints its URL first.

import { createServer, type IncomingMessage, request } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";

const [endpoint = "", agent = ""] = process.argv.slice(2);
const prefix = `${agent}__`;

function parse(body: string) {
  try {
    return JSON.parse(body);
  } catch {
    return null;
  }
}

/** Returns the body to send, and changes the header that repeats the name. */
function rename(body: string, { headers }: IncomingMessage): string {
  const message = parse(body);
  const isNamed = ["tools/call", "prompts/get"].includes(message?.method);
  const named = isNamed ? message.params : message?.params?.ref;
  if (typeof named?.name !== "string") return body;
  named.name = prefix + named.name;
  if (isNamed && headers["mcp-name"]) headers["mcp-name"] = prefix + headers["mcp-name"];
  return JSON.stringify(message);
}

const server = createServer(async (incoming, outgoing) => {
  const body = rename(await text(incoming), incoming);
  const { method, headers } = incoming;
  if (headers["content-length"]) headers["content-length"] = String(Buffer.byteLength(body));
  const forwarded = request(endpoint, { method, headers }, async (reply) => {
    const isList = /\/list$/.test(parse(body)?.method);
    if (isList) delete reply.headers["content-length"];
    outgoing.writeHead(reply.statusCode ?? 502, reply.headers).flushHeaders();
    if (isList) outgoing.end((await text(reply)).replaceAll(`"name":"${prefix}`, '"name":"'));
    else reply.on("error", () => outgoing.destroy()).pipe(outgoing);
  });
  outgoing.on("close", () => outgoing.writableEnded || forwarded.destroy());
  forwarded.on("error", () => outgoing.destroy()).end(body);
});
server.listen(0, "127.0.0.1", () => {
  console.log(`http://127.0.0.1:${(server.address() as AddressInfo).port}`);
});
