// Addresses inside the console. They sit in the fragment, so a link survives signing in.

/** @param {string} path @param {Record<string, string | null | undefined>} params */
export function href(path, params = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(params)) if (value) query.set(name, value);
  return `#/${path}${query.size ? `?${query}` : ""}`;
}

/**
 * The task's playback, at this call. The cursor finds an old task without a search.
 * @param {{task: string | null, call?: string, cursor?: string}} call
 */
export function taskHref({ task, call, cursor }) {
  return href(`tasks/${encodeURIComponent(task ?? "")}`, { call, near: cursor });
}

/** Shows the view again, even if the address is the same. @param {string} address */
export function go(address) {
  if (address === location.hash) dispatchEvent(new Event("hashchange"));
  else location.hash = address;
}

export function current() {
  const [path, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, ...rest] = path.split("/");
  return { name, argument: decode(rest.join("/")), params: new URLSearchParams(query.join("?")) };
}

/** @param {string} text */
function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
