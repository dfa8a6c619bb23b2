// All that a reader has chosen, and its place in the URL, so that a view can be reloaded, gone back
// to and shared.
'use strict';

/**
 * A path of frames in a view of that shape. In a view of another shape it picks the same samples.
 * @typedef {Shape & {path: number[]}} Zoom
 */
/**
 * @typedef {object} State
 * @property {Zoom[]} zooms each within those before it
 * @property {boolean} inverted
 * @property {boolean} byThread
 * @property {boolean} heaviestFirst
 * @property {boolean} ofShares in a comparison
 * @property {string} widths in a comparison
 * @property {string} query
 * @property {number} threads an entry of the thread list
 * @property {number[]} range its first and last slot, or nothing
 * @property {number} frame the function whose callers and callees are shown, or NONE
 * @property {string} sort a column of the table, after "-" if it is reversed
 * @property {boolean} hasTable
 * @property {boolean} hasLanes
 * @property {boolean} hidesIdle
 * @property {number} wait the selected one, or NONE
 * @property {boolean} showsWaker the graph has what that wait's waker was doing meanwhile
 */

/** @param {Zoom[]} zooms */
function zoomsText(zooms) {
  return zooms
      .map(({inverted, byThread, path}) => [2 * Number(inverted) + Number(byThread), ...path]
                                               .map(n => n.toString(36))
                                               .join('.'))
      .join('_');
}

/** @param {string} text @returns {Zoom[]} */
function parseZooms(text) {
  return text.split('_')
      .map(part => part.split('.').map(digits => parseInt(digits, 36)))
      .map(([ shape, ...path ]) => ({inverted : shape >= 2, byThread : shape % 2 === 1, path}))
      .filter(({path}) => path.length);
}

/** @param {State} state */
function fieldsOf(state) {
  return Object.entries({...state, zooms : zoomsText(state.zooms), range : state.range.join('-')})
      .map(([ key, value ]) => [key, String(typeof value === 'boolean' ? Number(value) : value)]);
}

/**
 * Has only what differs from the defaults.
 * @param {State} state
 * @param {State} defaults
 */
function stateText(state, defaults) {
  const usual = Object.fromEntries(fieldsOf(defaults));
  return String(
      new URLSearchParams(fieldsOf(state).filter(([ key, text ]) => text !== usual[key])));
}

/** @param {string} text @param {State} defaults @returns {State} */
function parseState(text, defaults) {
  const given = Object.fromEntries([...fieldsOf(defaults), ...new URLSearchParams(text) ]);
  const range = given.range.split('-').map(Number);
  return {
    zooms : parseZooms(given.zooms),
    inverted : given.inverted === '1',
    byThread : given.byThread === '1',
    heaviestFirst : given.heaviestFirst === '1',
    ofShares : given.ofShares === '1',
    widths : given.widths,
    query : given.query,
    threads : parseInt(given.threads, 10) || 0,
    range : range.length === 2 && range.every(Number.isInteger) ? range : [],
    frame : /^\d+$/.test(given.frame) ? Number(given.frame) : NONE,
    sort : given.sort,
    hasTable : given.hasTable === '1',
    hasLanes : given.hasLanes === '1',
    hidesIdle : given.hidesIdle === '1',
    wait : /^\d+$/.test(given.wait) ? Number(given.wait) : NONE,
    showsWaker : given.showsWaker === '1',
  };
}

/** Inside the page of `sonde serve` there is no URL, and that page keeps the text in its own. */
class Address {
  /** @param {(text: string) => void} onChange */
  constructor(onChange) {
    this.isEmbedded = location.href === 'about:srcdoc';
    this.text = location.hash.slice(1);
    this.gesture = '';
    /** @param {string} text */
    const arrive = text => {
      this.gesture = '';
      onChange(this.text = text);
    };
    addEventListener('popstate', () => arrive(location.hash.slice(1)));
    addEventListener('message', ({source, data}) => {
      if (this.isEmbedded && source === parent && typeof data === 'string' && data !== this.text)
        arrive(data);
    });
  }

  /** @param {Profile} profile */
  introduce({title, start_unix_ns, duration_ns}) {
    const fromMs = Math.round(start_unix_ns / 1e6);
    parent.postMessage({title, fromMs, toMs : fromMs + Math.round(duration_ns / 1e6)}, '*');
  }

  /**
   * @param {string} text
   * @param {string} gesture the steps of one, such as typing, are one entry of the history
   */
  save(text, gesture) {
    if (text === this.text)
      return;
    const replaces = Boolean(gesture) && gesture === this.gesture;
    this.text = text;
    this.gesture = gesture;
    try {
      if (this.isEmbedded)
        parent.postMessage({view : text, replaces}, '*');
      else
        history[replaces ? 'replaceState' : 'pushState'](null, '', `#${text}`);
    } catch {
      // A browser allows only so many in a row. The next change brings the URL up to date.
    }
  }
}
