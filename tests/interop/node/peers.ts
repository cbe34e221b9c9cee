// Calling other agents through the gateway. docs/guides/agents.md quotes the functions of this file.

import {
  type Client,
  ClientFactory,
  DefaultAgentCardResolver,
  JsonRpcTransportFactory,
  RestTransportFactory,
} from "@a2a-js/sdk/client";
import { type RequestContext, type RequestHeaders, STATE_HEADERS_KEY } from "@a2a-js/sdk/server";
import { context, propagation } from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import { W3CBaggagePropagator } from "@opentelemetry/core";
import type { Express } from "express";

export type Onward = Record<string, string>;

export function onwardHeaders(request: RequestContext): Onward {
  const received = request.context.state.get(STATE_HEADERS_KEY) as RequestHeaders;
  return {
    Authorization: `Bearer ${process.env.AGENT_TOKEN}`,
    "Reach-Chain": String(received["reach-chain"] ?? ""),
  };
}

export function connect(url: string, onward: () => Onward, binding = "JSONRPC"): Promise<Client> {
  const fetchImpl: typeof fetch = (input, init) =>
    fetch(input, { ...init, headers: { ...init?.headers, ...onward() } });
  const Transport = binding === "JSONRPC" ? JsonRpcTransportFactory : RestTransportFactory;
  const transports = [new Transport({ fetchImpl })];
  const cardResolver = new DefaultAgentCardResolver({ fetchImpl });
  return new ClientFactory({ transports, cardResolver }).createFromUrl(url);
}

export function carryBaggage(app: Express): void {
  context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
  propagation.setGlobalPropagator(new W3CBaggagePropagator());
  app.use((request, _response, next) => {
    context.with(propagation.extract(context.active(), request.headers), next);
  });
}

export function tracedHeaders(): Onward {
  const headers = { Authorization: `Bearer ${process.env.AGENT_TOKEN}` };
  propagation.inject(context.active(), headers);
  return headers;
}
