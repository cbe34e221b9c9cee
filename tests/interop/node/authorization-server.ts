// An authorization server on oidc-provider, with token exchange (RFC 8693) added as a grant type.
// It prints its URL first. `/login/USER` stands in for signing in, and `/exchanges` lists the requests.

import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { jwtVerify } from "jose";
import Provider, { type Client, errors } from "oidc-provider";

const GRANT = "urn:ietf:params:oauth:grant-type:token-exchange";
const ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token";
const PARAMETERS = ["subject_token", "subject_token_type", "audience", "scope"];
const ALL_SCOPES = ["notes:list", "notes:read", "notes:write"];
/** What each user may do. Anyone else can sign in, but gets no other token. */
const SCOPES: Record<string, string[]> = {
  ann: ALL_SCOPES,
  bob: ALL_SCOPES,
  reader: ["notes:list", "notes:read"],
};
/** How many seconds a token for each audience lasts. */
const LIFETIMES: Record<string, number> = { gateway: 3600, notes: 3600, diary: 3600, brief: 1 };

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
console.log(issuer);

const { publicKey, privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const provider = new Provider(issuer, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  clients: [
    {
      client_id: "reachgate",
      // With characters that Basic authentication has to encode.
      client_secret: "the gateway's: 100% secret+",
      grant_types: [GRANT],
      response_types: [],
    },
  ],
  features: { devInteractions: { enabled: false } },
  ttl: { AccessToken: (_context, token) => LIFETIMES[String(token.aud)] ?? 0 },
});
const exchanges: { user?: string; audience?: string; scope?: string }[] = [];

async function issue(client: Client, accountId: string, audience: string, scope: string) {
  const resourceServer = new provider.ResourceServer(audience, {
    audience,
    scope,
    accessTokenFormat: "jwt",
  });
  const fields = { client, accountId, scope, resourceServer, gty: GRANT, grantId: "" };
  const token = new provider.AccessToken(fields);
  return {
    access_token: await token.save(),
    issued_token_type: ACCESS_TOKEN,
    token_type: token.tokenType,
    expires_in: token.expiration,
    scope,
  };
}

provider.registerGrantType(
  GRANT,
  async (context) => {
    const params = context.oidc.params as Record<string, string | undefined>;
    const { subject_token = "", subject_token_type, audience = "", scope = "" } = params;
    if (subject_token_type !== ACCESS_TOKEN) throw new errors.InvalidRequest("unknown token type");
    const { payload } = await jwtVerify(subject_token, publicKey, { issuer, audience: "gateway" });
    const user = String(payload.sub);
    exchanges.push({ user, audience, scope });
    const allowed = SCOPES[user];
    // The description has the token, as a careless server's might.
    if (!allowed) throw new errors.InvalidRequest(`${subject_token} is of a suspended user`);
    if (!(audience in LIFETIMES)) throw new errors.InvalidTarget();
    if (scope.split(" ").some((asked) => !allowed.includes(asked))) {
      throw new errors.InvalidScope("the user may not do that", scope);
    }
    context.body = await issue(context.oidc.client as Client, user, audience, scope);
  },
  PARAMETERS,
);

provider.use(async (context, next) => {
  const [, route, user = ""] = context.path.split("/");
  if (route === "exchanges") context.body = exchanges.splice(0);
  else if (route === "login") {
    const client = (await provider.Client.find("reachgate")) as Client;
    context.body = await issue(client, user, "gateway", ALL_SCOPES.join(" "));
  } else await next();
});
server.on("request", provider.callback());
