// Formats numbers, sizes and times for people.

export const NONE = "–";

const compactly = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const whole = (number) => Math.round(number).toLocaleString("en");
export const compact = (number) => (number < 10_000 ? whole(number) : compactly.format(number));
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const gigabytes = (bytes) => (bytes / 1e9).toFixed(1);
export const size = (bytes) => (bytes < 1e9 ? `${whole(bytes / 1e6)} MB` : `${gigabytes(bytes)} GB`);
export const energy = (kwh) => (kwh < 1 ? `${(kwh * 1000).toFixed(kwh < 0.01 ? 1 : 0)} Wh` : `${kwh < 100 ? kwh.toFixed(1) : whole(kwh)} kWh`);
export const spaced = (code) => code.replaceAll("_", " ");
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
export const shellWord = (text) => (/^[\w:/.-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

const lists = new Intl.ListFormat("en");

/** Names the first few of these, and counts the rest. */
export function listed(names, most = 3) {
  return lists.format(names.length > most ? [...names.slice(0, most), `${names.length - most} more`] : names);
}

export function counted(count, one, several = `${one}s`) {
  return `${whole(count)} ${count === 1 ? one : several}`;
}

export function duration(ms) {
  if (ms === null || ms === undefined) return NONE;
  if (ms < 1000) return `${Math.round(ms)} ms`;
  return ms < 100_000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60_000)} min`;
}

/** A time in its largest whole unit, and at least a second. */
export function lasting(ms) {
  const units = [["d", 86_400_000], ["h", 3_600_000], ["min", 60_000], ["s", 1000]];
  const [unit, length] = units.find(([, length]) => ms >= length) ?? units.at(-1);
  return `${Math.max(Math.floor(ms / length), 1)} ${unit}`;
}

export const ago = (ms) => (ms >= 1000 ? `${lasting(ms)} ago` : "just now");

export function money(amount, currency) {
  const digits = { minimumFractionDigits: 2, maximumFractionDigits: amount < 1 ? 4 : 2 };
  const isCode = /^[A-Za-z]{3}$/.test(currency);
  if (!isCode) return `${amount.toLocaleString("en", digits)} ${currency}`;
  return amount.toLocaleString("en", { style: "currency", currency, ...digits });
}
