// Values as people read them.

/** Controls, marks that reorder text, and characters that hide it. Joiners are part of writing. */
const HIDDEN = /(?![\n\t]|\u200c|\u200d)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

/** @param {string} text */
export const visible = (text) =>
  text.replace(HIDDEN, (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`);

/** In UTC, as the log has it. Today's date is left out. @param {string} time */
export function clock(time) {
  const isToday = time.startsWith(new Date().toISOString().slice(0, 10));
  return time.slice(isToday ? 11 : 0, 19).replace("T", " ");
}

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

/** @param {string} text @param {number} longest */
export function shorten(text, longest) {
  const characters = [...text];
  return characters.length > longest ? `${characters.slice(0, longest - 1).join("")}…` : text;
}

/** @param {unknown} error */
export function sentence(error) {
  const text = error instanceof Error ? error.message : String(error);
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
}
