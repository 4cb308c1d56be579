// Calls the gateway, with the operator's proof or the API key if this page has one.

import { kept } from "./storage.js";

const TIMEOUT_MS = 15_000;
const ORDER_TIMEOUT_MS = 60_000; // the gateway first asks the room, in several rounds

export const apiKey = kept("sessionStorage", "tokenroom.key");
export const proof = kept("localStorage", "tokenroom.proof");

export class Refusal extends Error {
  /** `param` is the path of the field at fault, if there is one. */
  constructor(message, code, param = null) {
    super(message);
    this.code = code;
    this.param = param;
  }
}

const SILENT = "The gateway does not answer. Check that `tokenroom up` or `tokenroom gateway` still runs.";

/** A header holds bytes, and the gateway compares those of UTF-8. */
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

/** A login code or a key that is being tried takes the place of what the page has. */
function credentials({ loginCode, key }) {
  const operator = loginCode ?? (key === undefined && proof.get());
  if (operator) return { Authorization: `Operator ${asHeader(operator)}` };
  const bearer = key ?? apiKey.get();
  return bearer ? { Authorization: `Bearer ${asHeader(bearer)}` } : {};
}

/** With a body it is a POST. Whatever goes wrong is thrown as a Refusal. */
export async function call(path, { body, signal, ...tried } = {}) {
  signal ??= AbortSignal.timeout(body ? ORDER_TIMEOUT_MS : TIMEOUT_MS);
  const options = { headers: credentials(tried), signal };
  if (body) {
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
    options.headers["Content-Type"] = "application/json";
  }
  const response = await fetch(path, options).catch(() => null);
  if (response?.ok) return response;
  const error = (await response?.json().catch(() => null))?.error;
  throw new Refusal(error?.message ?? SILENT, error?.code ?? "silent", error?.param);
}

function brokeOff() {
  throw new Refusal(SILENT, "silent");
}

export const ask = async (path, options) => (await call(path, options)).json().catch(brokeOff);
export const askForText = async (path) => (await call(path)).text().catch(brokeOff);
