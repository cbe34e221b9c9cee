// Formats times, durations, counts and errors for display.

/**
 * Control characters, and characters that reorder or hide text. Joiners and the emoji selector are
 * allowed after a character that is not ASCII, because some scripts need them.
 */
const HIDDEN =
  /(?![\n\t]|(?<=\P{ASCII})(?:\u200c|\u200d|\ufe0f))[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;

/** @param {string} text */
export const escapeHidden = (text) =>
  text.replace(HIDDEN, (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`);

/** Formats a time in UTC, as in the log, and omits the date if it is today. @param {string} time */
export function formatTime(time) {
  const isToday = time.startsWith(today());
  return time.slice(isToday ? 11 : 0, 19).replace("T", " ");
}

/**
 * Turns a time as the console shows it into one that the gateway reads, by adding today's date if
 * it has none. Any other text is left as it is.
 * @param {string} text
 */
export function completeTime(text) {
  const time = text.replace(/\s*UTC$/i, "");
  if (!/^\d\d?:\d\d(:\d\d(\.\d+)?)?$/.test(time)) return time;
  return `${today()} ${time.replace(/^\d:/, "0$&")}`;
}

const today = () => new Date().toISOString().slice(0, 10);

/** @param {number} ms */
export function duration(ms) {
  if (ms < 10) return `${Number(ms.toFixed(1))} ms`;
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 120_000) return `${Number((ms / 1000).toFixed(1))} s`;
  if (ms < 7_200_000) return `${Math.round(ms / 60_000)} min`;
  return `${Math.round(ms / 3_600_000)} h`;
}

/** @param {number} number @param {string} noun */
export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** @param {string} text @param {number} maxLength */
export function shorten(text, maxLength) {
  const characters = [...text];
  return characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}…` : text;
}

/** The error's message, with a capital letter and a full stop. @param {unknown} error */
export function errorText(error) {
  const text = error instanceof Error ? error.message : String(error);
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
}
