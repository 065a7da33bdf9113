// Formats numbers and lists for display.

/** Formats a measured time, in the unit and precision that suit its size. */
export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 99.95) return `${seconds.toFixed(1)} s`;
  return age(seconds);
}

/** Formats a time in whole units, so that a value which each poll updates seldom changes its text. */
export function age(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86400)} d`;
}

/** Returns a count with its noun, such as "2 requests". */
export const counted = (count, noun) => `${count}\u00a0${noun}${count === 1 ? "" : "s"}`;

/** Joins the parts with dots, leaving out those that are empty, 0 or false. */
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export const secondsSince = (start) => (performance.now() - start) / 1000;
