// The console's own URLs. The route is in the fragment, so a link still works after signing in.

/** @param {string} path @param {Record<string, string | null | undefined>} params */
export function href(path, params = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(params)) if (value) query.set(name, value);
  return `#/${path}${query.size ? `?${query}` : ""}`;
}

/**
 * The URL of a task's page, with this call selected. The cursor lets the gateway find an old task
 * without searching the whole log.
 * @param {{task: string | null, call?: string, cursor?: string}} call
 */
export function taskHref({ task, call, cursor }) {
  return href(`tasks/${encodeURIComponent(task ?? "")}`, { call, near: cursor });
}

/** Navigates to `address`, and reloads the view if it is already there. @param {string} address */
export function navigateTo(address) {
  if (address === location.hash) dispatchEvent(new Event("hashchange"));
  else location.hash = address;
}

/**
 * Changes the address without reloading the view or adding to the history.
 * @param {string} name @param {string} value
 */
export function setParameter(name, value) {
  const { params } = currentRoute();
  params.set(name, value);
  history.replaceState(history.state, "", `${location.hash.split("?")[0]}?${params}`);
}

export function currentRoute() {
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
