// A real OIDC provider on loopback, for the tests of single sign-on.
//
// It prints its issuer. Each line on its input then makes it sign with a new key, and is answered with `rotated`.
// Every client's secret is `client-secret`, and every token has the audience `kafka` and the group `staff`.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const TOKEN_SECONDS = Number(process.argv[2]);

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (server.address()).port}`;

/** @type {import("oidc-provider").Configuration} */
const configuration = {
  clients: [
    {
      client_id: "billing",
      client_secret: "client-secret",
      grant_types: ["client_credentials"],
      response_types: [],
    },
    {
      client_id: "console",
      client_secret: "client-secret",
      grant_types: ["authorization_code", "refresh_token"],
      // A native client may come back to any port on loopback (RFC 8252).
      application_type: "native",
      redirect_uris: ["http://127.0.0.1/login/callback"],
    },
  ],
  cookies: { keys: [randomUUID()] },
  extraTokenClaims: () => ({ groups: ["staff"] }),
  features: {
    clientCredentials: { enabled: true },
    devInteractions: { enabled: false },
    resourceIndicators: {
      defaultResource: () => "urn:kafka",
      useGrantedResource: () => true,
      getResourceServerInfo: () => ({ scope: "openid", audience: "kafka", accessTokenFormat: "jwt" }),
    },
  },
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
  issueRefreshToken: () => true,
  pkce: { required: () => true },
  rotateRefreshToken: true,
  ttl: { AccessToken: TOKEN_SECONDS, ClientCredentials: TOKEN_SECONDS },
};

/** @type {import("oidc-provider").JWK[]} */
const keys = [];

/** The newest key signs, and the older ones stay in the key set. */
function withNewKey() {
  const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
  keys.unshift({ ...privateKey.export({ format: "jwk" }), kid: randomUUID() });
  return new Provider(issuer, { ...configuration, jwks: { keys: structuredClone(keys) } });
}

/**
 * Anybody is who they say they are.
 * @type {import("node:http").RequestListener}
 */
async function logIn(request, response) {
  const accountId = new URLSearchParams(await text(request)).get("username");
  if (!accountId) {
    response.setHeader("content-type", "text/html");
    response.end(
      '<form method="post"><input name="username"><input name="password"><button>Sign In</button>',
    );
    return;
  }
  const grant = new provider.Grant({ accountId, clientId: "console" });
  grant.addOIDCScope("openid");
  grant.addResourceScope("urn:kafka", "openid");
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, result);
}

// The library's notices must not pass for an answer.
console.info = console.error;
let provider = withNewKey();
server.on("request", (request, response) =>
  (request.url?.startsWith("/interaction/") ? logIn : provider.callback())(request, response),
);
console.log(issuer);
const commands = createInterface(process.stdin);
commands.on("line", () => {
  provider = withNewKey();
  console.log("rotated");
});
commands.on("close", () => process.exit());
