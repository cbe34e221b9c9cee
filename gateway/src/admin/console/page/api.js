// The client for the admin API. The token is sent as a header and never as a cookie, so a browser
// cannot add it to another site's request.

const TOKEN_KEY = "reachgate-token";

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
  sessionStorage.setItem(TOKEN_KEY, token);
}

/**
 * @template T
 * @param {string} path @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
export function get(path, signal) {
  return send(path, { signal });
}

/** @param {string} path @param {object} body */
export function post(path, body) {
  return send(path, { method: "POST", body: JSON.stringify(body) });
}

/** @param {string} path @param {RequestInit} request */
async function send(path, request) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` };
  const response = await fetch(`api/${path}`, { ...request, headers }).catch((error) => {
    throw request.signal?.aborted ? error : new ApiError(0, "the gateway did not answer");
  });
  if (response.status === 401) {
    clearToken();
    dispatchEvent(new Event("signed-out"));
  }
  const text = await response.text();
  if (!response.headers.get("content-type")?.startsWith("application/json")) {
    throw new ApiError(response.status, `the response (HTTP ${response.status}) is not JSON`);
  }
  const body = JSON.parse(text, preserveLargeIntegers);
  if (!response.ok) throw new ApiError(response.status, body.error.message);
  return body;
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
