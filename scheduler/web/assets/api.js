// The JSON API. The token is kept for this origin alone, and sent only in a header.

const KEY = "monsoon-token";
let clockSkewMs = 0;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => localStorage.getItem(KEY) !== null;
export const forgetToken = () => localStorage.removeItem(KEY);

// Takes a token, or a whole link with one.
export function keepToken(text) {
  localStorage.setItem(KEY, (/token=(\w+)/.exec(text)?.[1] ?? text).replace(/\W/g, ""));
}

// By the scheduler's clock, which all of its times follow.
export const now = () => Date.now() + clockSkewMs;

async function ask(method, path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const response = await fetch(`/api/v1/${path}?${new URLSearchParams(given)}`, {
    method,
    headers: { Authorization: `Bearer ${localStorage.getItem(KEY)}` },
    signal: AbortSignal.timeout(10000),
  });
  const skewMs = Date.parse(response.headers.get("Date")) + 500 - Date.now();
  clockSkewMs = Math.abs(skewMs) > 2000 ? skewMs : 0;
  const body = await response.json();
  if (!response.ok) throw new Refusal(response.status, body.error);
  return body;
}

export const get = (path, query) => ask("GET", path, query);
export const post = (path) => ask("POST", path);
