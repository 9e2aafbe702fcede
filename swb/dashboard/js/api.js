// Requests to agentd, and the sign-in that they carry.

import { redraw } from "./screen.js";

const KEY = "page-key";

export class Refusal extends Error {
  constructor({ error, code }) {
    super(error);
    this.code = code;
  }
}

export function isSignedIn() {
  return localStorage.getItem(KEY) !== null;
}

export async function request(path, options) {
  const key = localStorage.getItem(KEY);
  let response;
  try {
    response = await fetch(path, { ...options, headers: { "X-Swb-Page-Key": key } });
  } catch {
    throw new Error("agentd can't be reached. Check it with `swb doctor`, then try again.");
  }
  if (response.ok) return response;
  // Another tab may have signed in afresh while this request was under way.
  const isOurKeyRefused = response.status === 401 && key === localStorage.getItem(KEY);
  if (isOurKeyRefused && path !== "/ui/sign-in") forgetKey();
  throw new Refusal(await response.json());
}

export function post(operation, fields = {}) {
  return request(`/v1/${operation}`, { method: "POST", body: JSON.stringify(fields) });
}

export async function call(operation, fields) {
  return (await post(operation, fields)).json();
}

export async function signIn(code) {
  const response = await request("/ui/sign-in", { method: "POST", body: code });
  localStorage.setItem(KEY, (await response.json()).key);
}

export async function signOut() {
  await request("/ui/sign-out", { method: "POST" });
  forgetKey();
}

function forgetKey() {
  localStorage.removeItem(KEY);
  redraw();
}
