// The server's page: processes by CPU use, and a flame graph of the one that is chosen. Names from
// the machine only ever become text nodes.
'use strict';

/**
 * @typedef {{pid: number, comm: string, command: string, cpu_ns: number, rss_bytes: number}}
 * Process
 * @typedef {{id: string, recording: boolean}} Recorder
 * @typedef {object} Overview
 * @property {string} host
 * @property {string} kernel
 * @property {number} clock_ns
 * @property {Process[]} processes
 * @property {Recorder[]} recorders
 */

const FIRST_REFRESH_MS = 400;
const REFRESH_MS = 2000;
const AIMING_MS = 2000;
const MAX_ROWS = 200;
const RATE_HZ = 499;
const TOKEN_KEY = 'sonde-token';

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

/** @param {number} bytes */
const formatBytes = bytes =>
    bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;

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
    this.token = '';
    try {
      this.token = sessionStorage.getItem(TOKEN_KEY) ?? '';
    } catch {
      // The browser forbids storage, so the token lasts until a reload.
    }
  }

  /** @param {string} token */
  signIn(token) {
    this.token = token;
    try {
      sessionStorage.setItem(TOKEN_KEY, token);
    } catch {
      // As above.
    }
  }

  /** @param {string} url @param {AbortSignal} [signal] */
  async get(url, signal) {
    // A header's value is bytes.
    const bytes = String.fromCharCode(...new TextEncoder().encode(this.token));
    const response =
        await fetch(url, {signal, headers : bytes ? {Authorization : `Bearer ${bytes}`} : {}});
    if (!response.ok)
      throw new Refusal(response.status, await response.text());
    return response;
  }
}

/** The right side: a capture under way, its graph, or why there is none. */
class Viewer {
  /** @param {Server} server */
  constructor(server) {
    this.server = server;
    this.request = new AbortController();
    part('#cancel').addEventListener('click', () => {
      this.request.abort();
      this.say('Cancelled', 'Choose a process to try again.', false);
    });
  }

  /** @param {string} headline @param {string} detail @param {boolean} isBusy */
  say(headline, detail, isBusy) {
    part('#headline').textContent = headline;
    part('#detail').textContent = detail;
    part('#progress').hidden = part('#cancel').hidden = !isBusy;
    part('#notice').hidden = false;
    part('#graph').hidden = part('#result').hidden = true;
  }

  /** @param {string} html @param {string} warning */
  show(html, warning) {
    // With no origin, the graph has no way to the token.
    const frame = document.createElement('iframe');
    frame.setAttribute('sandbox', 'allow-scripts');
    frame.title = 'Flame graph';
    frame.srcdoc = html;
    part('#notice').hidden = true;
    part('#graph').hidden = part('#result').hidden = false;
    part('#graph').replaceChildren(frame);
    part('#warning').textContent = warning;
    const save = pick('#save', HTMLAnchorElement);
    URL.revokeObjectURL(save.href);
    save.href = URL.createObjectURL(new Blob([ html ], {type : 'application/octet-stream'}));
  }

  /**
   * Hanging up on the request before stops its capture.
   * @param {string} route @param {Record<string, string>} parameters
   * @param {string} headline @param {string} detail
   */
  async load(route, parameters, headline, detail) {
    this.request.abort();
    const {signal} = this.request = new AbortController();
    this.say(headline, detail, true);
    const progress = pick('#progress', HTMLProgressElement), startMs = performance.now();
    progress.removeAttribute('value');
    const timer = setInterval(() => {
      const share = (performance.now() - startMs) / 1000 / Number(parameters.seconds);
      if (share < 1)
        progress.value = share;
      else
        progress.removeAttribute('value');
    }, 100);
    try {
      const query = new URLSearchParams({...parameters, format : 'html'});
      const response = await this.server.get(`debug/pprof/${route}?${query}`, signal);
      this.show(await response.text(), response.headers.get('Sonde-Warning') ?? '');
    } catch (error) {
      if (!signal.aborted)
        this.say('There is no graph', explain(error), false);
    } finally {
      clearInterval(timer);
    }
  }
}

/** The left side. */
class Machine {
  /** @param {Server} server @param {Viewer} viewer */
  constructor(server, viewer) {
    this.server = server;
    this.viewer = viewer;
    /** @type {Overview | undefined} */
    this.overview = undefined;
    /** @type {Map<number, number>} Percent of one core, by pid. */
    this.loads = new Map();
    /** @type {Map<number, HTMLElement>} Kept between refreshes, for the focus and for clicks. */
    this.rows = new Map();
    this.chosenPid = 0;
    this.shownRecorders = '';
    this.timer = 0;
    this.aimingUntilMs = 0;
    part('#processes')
        .addEventListener('pointermove', () => this.aimingUntilMs = performance.now() + AIMING_MS);
    part('#filter').addEventListener('input', () => this.drawProcesses(true));
    part('#login').addEventListener('submit', event => {
      event.preventDefault();
      server.signIn(pick('#token', HTMLInputElement).value.trim());
      this.refresh();
    });
    document.addEventListener('visibilitychange', () => this.refresh());
  }

  async refresh() {
    clearTimeout(this.timer);
    if (document.hidden)
      return;
    let problem = '', needsToken = false;
    const isFirst = !this.overview;
    try {
      this.take(await (await this.server.get('v1/overview')).json());
    } catch (error) {
      needsToken = error instanceof Refusal && error.status === 401;
      problem = !needsToken ? explain(error) : this.server.token ? 'That is not the token.' : '';
    }
    part('#problem').textContent = problem;
    part('#problem').hidden = !problem;
    part('#login').hidden = !needsToken;
    part('#machine').hidden = needsToken || !this.overview;
    clearTimeout(this.timer);
    if (needsToken) {
      part('#summary').textContent = 'Not signed in';
      part('#token').focus();
    } else {
      this.timer =
          setTimeout(() => this.refresh(), isFirst && !problem ? FIRST_REFRESH_MS : REFRESH_MS);
    }
  }

  /** @param {Overview} overview */
  take(overview) {
    const before = this.overview, isFirstRanking = !this.loads.size;
    this.overview = overview;
    if (before && overview.clock_ns > before.clock_ns) {
      const earlier = new Map(before.processes.map(each => [each.pid, each.cpu_ns]));
      this.loads = new Map(overview.processes.map(({pid, cpu_ns}) => {
        const was = earlier.get(pid) ?? 0;
        return [
          pid, 100 * (cpu_ns - (was <= cpu_ns ? was : 0)) / (overview.clock_ns - before.clock_ns)
        ];
      }));
    }
    document.title = `${overview.host} · sonde`;
    part('#host').textContent = overview.host;
    part('#summary').textContent =
        `${overview.processes.length} processes · Linux ${overview.kernel}`;
    this.drawRecorders(overview.recorders);
    // A row must not move away from a pointer that is aiming at it, or from the keyboard.
    const isAiming = performance.now() < this.aimingUntilMs ||
                     document.querySelector('#processes :focus-visible');
    this.drawProcesses(isFirstRanking || !isAiming);
  }

  /** @param {Recorder[]} recorders */
  drawRecorders(recorders) {
    if (this.shownRecorders === JSON.stringify(recorders))
      return;
    this.shownRecorders = JSON.stringify(recorders);
    part('#recorders').replaceChildren(...recorders.map(({id, recording}) => {
      const row = document.createElement('li'), name = document.createElement('span');
      name.className = recording ? 'id' : 'id stopped';
      name.textContent = `Recorder ${id}`;
      name.title = recording ? 'Recording' : 'Not recording';
      row.append(name, ...['1m', '15m', '1h'].map(last => {
        const button = document.createElement('button');
        button.textContent = last;
        button.title = `Show the last ${last}`;
        button.addEventListener('click', () => {
          this.chosenPid = 0;
          this.drawProcesses(false);
          this.viewer.load('history', {id, last}, `Reading the recorder ${id}`, `The last ${last}`);
        });
        return button;
      }));
      return row;
    }));
  }

  /** @param {number} pid */
  choose(pid) {
    const seconds = pick('#seconds', HTMLSelectElement).value,
          mode = pick('#mode', HTMLSelectElement).value;
    const comm = this.overview?.processes.find(each => each.pid === pid)?.comm ?? 'a process';
    this.chosenPid = pid;
    this.drawProcesses(false);
    this.viewer.load('profile',
                     {pid : `${pid}`, seconds, hz : `${RATE_HZ}`, ...(mode ? {mode} : {})},
                     `Sampling ${comm}`, `Process ${pid}, for ${seconds} s`);
  }

  /** @param {Process} process */
  rowFor({pid, comm, command, rss_bytes}) {
    let row = this.rows.get(pid);
    if (!row) {
      row = part('li', document.importNode(pick('#process', HTMLTemplateElement).content, true));
      row.dataset.pid = `${pid}`;
      part('button', row).addEventListener('click', () => this.choose(pid));
    }
    const load = this.loads.get(pid), button = part('button', row);
    part('.comm', row).textContent = comm;
    part('.command', row).textContent = command ? `${pid} · ${command}` : `${pid}`;
    part('.cpu', row).textContent = load === undefined ? '…' : `${load.toFixed(1)}%`;
    part('.memory', row).textContent = rss_bytes ? formatBytes(rss_bytes) : '';
    row.classList.toggle('idle', !load);
    button.title = command;
    button.style.setProperty('--load', `${Math.min(load ?? 0, 100)}%`);
    button.setAttribute('aria-current', `${pid === this.chosenPid}`);
    return row;
  }

  /** @param {boolean} mayReorder */
  drawProcesses(mayReorder) {
    const filter = pick('#filter', HTMLInputElement).value.trim().toLowerCase();
    /** @param {Process} process */
    const load = process => this.loads.get(process.pid) ?? 0;
    const matching =
        (this.overview?.processes ?? [])
            .filter(each =>
                        `${each.pid} ${each.comm} ${each.command}`.toLowerCase().includes(filter))
            .sort((a, b) => load(b) - load(a) || b.cpu_ns - a.cpu_ns || a.pid - b.pid);
    if (!mayReorder) {
      matching.filter(each => this.rows.has(each.pid)).forEach(each => this.rowFor(each));
      return;
    }
    this.rows = new Map(matching.slice(0, MAX_ROWS).map(each => [each.pid, this.rowFor(each)]));
    part('#processes').replaceChildren(...this.rows.values());
    const rest = matching.length - this.rows.size;
    part('#rest').textContent = rest ? `${rest} quieter ones are left out; the filter finds them.`
                                : matching.length ? ''
                                                  : 'No process matches.';
  }
}

const server = new Server();
new Machine(server, new Viewer(server)).refresh();
