// The client for the admin API. The token is sent as a header and never as a cookie, so a browser
// cannot add it to another site's request.

const TOKEN_KEY = "reachgate-token";
/** An action gets longer, because giving up on one leaves its result unknown. */
const [READ_TIMEOUT_MS, ACTION_TIMEOUT_MS] = [15_000, 30_000];

export class ApiError extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;
export const clearToken = () => sessionStorage.removeItem(TOKEN_KEY);

/** @param {string} token */
export function saveToken(token) {
  // A browser would refuse to send such a header, which looks like a gateway that is down.
  const [stray] = token.match(/[^ -~]/u) ?? [];
  if (stray) {
    throw new Error(
      `a token cannot contain \`${stray}\`. Check that you copied the token and nothing around it`,
    );
  }
  sessionStorage.setItem(TOKEN_KEY, token);
}

/**
 * @template T
 * @param {string} path @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
export function get(path, signal) {
  return send(path, { signal }, READ_TIMEOUT_MS);
}

/** @param {string} path @param {object} body */
export function post(path, body) {
  return send(path, { method: "POST", body: JSON.stringify(body) }, ACTION_TIMEOUT_MS);
}

/** @param {string} path @param {RequestInit} request @param {number} timeoutMs */
async function send(path, request, timeoutMs) {
  const { response, text } = await exchange(path, request, timeoutMs);
  if (response.status === 401) {
    clearToken();
    dispatchEvent(new Event("signed-out"));
  }
  if (!response.headers.get("content-type")?.startsWith("application/json")) {
    throw new ApiError(response.status, `the response (HTTP ${response.status}) is not JSON`);
  }
  const body = JSON.parse(text, preserveLargeIntegers);
  if (!response.ok) throw new ApiError(response.status, body.error.message);
  return body;
}

/** @param {string} path @param {RequestInit} request @param {number} timeoutMs */
async function exchange(path, request, timeoutMs) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` };
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), timeoutMs);
  const signal = AbortSignal.any([timeout.signal, request.signal ?? timeout.signal]);
  try {
    const response = await fetch(`api/${path}`, { ...request, headers, signal });
    return { response, text: await response.text() };
  } catch (error) {
    if (request.signal?.aborted) throw error;
    const limit = timeout.signal.aborted ? ` within ${timeoutMs / 1000} seconds` : "";
    throw new ApiError(0, `the gateway did not answer${limit}`);
  } finally {
    clearTimeout(timer);
  }
}

/**
 * A `JSON.parse` reviver that keeps large integers exact. An approver must see the account number
 * that was sent, and not the nearest double.
 * @param {string} _key @param {unknown} value @param {{source?: string}} [context]
 */
function preserveLargeIntegers(_key, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded && context?.source && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
}
