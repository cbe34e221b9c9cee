// The shop's guide on the Node SDK, as a scripted stand-in: node guide.ts by-hand | traced

import type { AddressInfo } from "node:net";
import { AgentCard, Message, SendMessageRequest } from "@a2a-js/sdk";
import {
  AgentEvent,
  type AgentExecutor,
  DefaultRequestHandler,
  InMemoryTaskStore,
} from "@a2a-js/sdk/server";
import { agentCardHandler, jsonRpcHandler, UserBuilder } from "@a2a-js/sdk/server/express";
import express from "express";
import { carryBaggage, connect, onwardHeaders, tracedHeaders } from "./peers.ts";

const isTraced = process.argv[2] === "traced";

function message(role: string, text: unknown): object {
  return { messageId: crypto.randomUUID(), role, parts: [{ text }] };
}

const executor: AgentExecutor = {
  async execute(request, events): Promise<void> {
    const onward = isTraced ? tracedHeaders : () => onwardHeaders(request);
    const inventory = await connect(`${process.env.GATEWAY_URL}/inventory/`, onward);
    const question = message("ROLE_USER", request.userMessage.parts[0]?.content?.value);
    const task = await inventory.sendMessage(SendMessageRequest.fromJSON({ message: question }));
    const answer = "artifacts" in task ? task.artifacts[0]?.parts[0]?.content?.value : "";
    events.publish(AgentEvent.message(Message.fromJSON(message("ROLE_AGENT", answer))));
    events.finished();
  },
  async cancelTask(): Promise<void> {},
};

const app = express();
if (isTraced) {
  carryBaggage(app);
}
const server = app.listen(0, "127.0.0.1", () => {
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const card = AgentCard.fromJSON({
    name: "guide",
    version: "1",
    supportedInterfaces: [{ url, protocolBinding: "JSONRPC", protocolVersion: "1.0" }],
    capabilities: { streaming: true },
  });
  const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
  app.use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }));
  app.use("/", jsonRpcHandler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
  console.log(url);
});
