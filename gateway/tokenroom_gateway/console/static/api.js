// Calls the gateway, with the operator's proof or the API key if this page has one.

const TIMEOUT_MS = 30_000;

/** A secret in the browser's storage, or only in this page where that is blocked. */
function kept(storage, name) {
  let fallback = null;
  return {
    get() {
      try {
        return window[storage].getItem(name);
      } catch {
        return fallback;
      }
    },
    set(value) {
      try {
        if (value) window[storage].setItem(name, value);
        else window[storage].removeItem(name);
      } catch {
        fallback = value;
      }
    },
  };
}

export const apiKey = kept("sessionStorage", "tokenroom.key");
export const proof = kept("localStorage", "tokenroom.proof");

export class Refusal extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

export const SILENT = "The gateway does not answer. Check that `tokenroom up` or `tokenroom gateway` still runs.";

/** A header holds bytes, and the gateway compares those of UTF-8. */
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

function credentials(loginCode) {
  const operator = loginCode ?? proof.get();
  if (operator) return { Authorization: `Operator ${asHeader(operator)}` };
  return apiKey.get() ? { Authorization: `Bearer ${asHeader(apiKey.get())}` } : {};
}

/** With a body it is a POST. Whatever goes wrong is thrown as a Refusal. */
export async function call(path, { body, loginCode, signal } = {}) {
  const options = { headers: credentials(loginCode), signal: signal ?? AbortSignal.timeout(TIMEOUT_MS) };
  if (body) {
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
    options.headers["Content-Type"] = "application/json";
  }
  const response = await fetch(path, options).catch(() => null);
  if (response?.ok) return response;
  const error = (await response?.json().catch(() => null))?.error;
  throw new Refusal(error?.message ?? SILENT, error?.code ?? "silent");
}

export const ask = async (path, options) => (await call(path, options)).json();
