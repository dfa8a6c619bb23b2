// Asking the server, and what the rest of its page shares. Names from the machine only ever become
// text nodes.
'use strict';

const TOKEN_KEY = 'sonde-token';
const LONGEST_TOKEN_BYTES = 255;

/**
 * @template {Element} T
 * @param {string} selector @param {new() => T} type @param {ParentNode} within @returns {T}
 */
function pick(selector, type, within = document) {
  const found = within.querySelector(selector);
  if (found instanceof type)
    return found;
  throw new Error(`nothing matches ${selector}`);
}

/** @param {string} selector @param {ParentNode} within */
const part = (selector, within = document) => pick(selector, HTMLElement, within);

/** @param {unknown} error */
const explain = error => error instanceof Refusal ? error.message : 'The server cannot be reached.';

/**
 * As 2026-03-01 14:05:30, in the reader's zone like every time here.
 * @param {number} ms
 */
const localTime = ms => new Date(ms - new Date(ms).getTimezoneOffset() * 60e3)
                            .toISOString()
                            .slice(0, 19)
                            .replace('T', ' ');

/** @param {number} fromMs @param {number} toMs */
function spanText(fromMs, toMs) {
  const from = localTime(fromMs), to = localTime(toMs);
  return `${from} to ${from.slice(0, 10) === to.slice(0, 10) ? to.slice(11) : to}`;
}

/** What lasts as long as the tab, unless the browser forbids that or has no room. */
const session = {
  /** @param {string} key */
  get(key) {
    try {
      return sessionStorage.getItem(key) ?? '';
    } catch {
      return '';
    }
  },
  /** @param {string} key @param {string} value */
  set(key, value) {
    try {
      sessionStorage.removeItem(key);
      sessionStorage.setItem(key, value);
    } catch {
      // It then lasts until a reload.
    }
  },
};

class Refusal extends Error {
  /** @param {number} status @param {string} sentence */
  constructor(status, sentence) {
    super(sentence.trim());
    this.status = status;
  }
}

/** URLs are relative, so the page also works below a proxy's prefix. */
class Server {
  constructor() {
    this.token = session.get(TOKEN_KEY);
  }

  /** @param {string} token */
  signIn(token) {
    session.set(TOKEN_KEY, this.token = token);
  }

  /** @param {string} url @param {AbortSignal} [signal] */
  async get(url, signal) {
    // A header's value is bytes. One that no token can be would fail before the server saw it.
    const bytes = new TextEncoder().encode(this.token);
    const canBeToken = bytes.length <= LONGEST_TOKEN_BYTES && bytes.every(byte => byte >= 32);
    /** @type {Record<string, string>} */
    const headers = bytes.length && canBeToken
                        ? {Authorization : `Bearer ${String.fromCharCode(...bytes)}`}
                        : {};
    const response = await fetch(url, {signal, headers});
    if (response.ok)
      return response;
    // A proxy, or the HTTP library, may answer with a whole page.
    const isSentence = response.headers.get('Content-Type')?.startsWith('text/plain');
    throw new Refusal(response.status, isSentence ? await response.text()
                                                  : `The server answered ${response.status}.`);
  }
}
