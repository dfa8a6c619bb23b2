// The server's page: processes by CPU use, and a flame graph of the one that is chosen.
'use strict';

/**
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

/** @param {number} bytes */
const formatBytes = bytes =>
    bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;

class Machine {
  /** @param {Server} server @param {Viewer} viewer */
  constructor(server, viewer) {
    this.server = server;
    this.viewer = viewer;
    this.recorders = new Recorders(viewer);
    /** @type {Overview | undefined} */
    this.overview = undefined;
    this.overviewMs = 0;
    /** @type {Map<number, Load>} By pid. */
    this.loads = new Map();
    /** @type {Map<number, HTMLElement>} Kept between refreshes, for the focus and for clicks. */
    this.rows = new Map();
    this.chosenPid = 0;
    this.timer = 0;
    this.aimingUntilMs = 0;
    this.hasFollowedAddress = false;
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
    part('#machine').classList.toggle('stale', Boolean(problem));
    clearTimeout(this.timer);
    if (needsToken) {
      this.server.signIn('');
      part('#summary').textContent = 'Not signed in';
      this.viewer.bringForward(false);
      pick('#token', HTMLInputElement).select();
      part('#token').focus();
      return;
    }
    if (problem)
      part('#summary').textContent =
          this.overview ? `Out of date: as of ${localTime(this.overviewMs)}` : 'Not connected';
    if (!this.hasFollowedAddress)
      this.viewer.follow();
    this.hasFollowedAddress = true;
    this.timer =
        setTimeout(() => this.refresh(), isFirst && !problem ? FIRST_REFRESH_MS : REFRESH_MS);
  }

  /** @param {Overview} overview */
  take(overview) {
    const before = this.overview, isFirstRanking = !this.loads.size;
    this.overview = overview;
    this.overviewMs = Date.now();
    if (before && overview.clock_ns > before.clock_ns)
      this.loads =
          loadsBetween(before.processes, overview.processes, overview.clock_ns - before.clock_ns);
    this.viewer.agentAnswers(overview.host);
    part('#host').textContent = overview.host;
    const {length} = overview.processes;
    part('#summary').textContent =
        `${length} process${length === 1 ? '' : 'es'} · Linux ${overview.kernel}`;
    this.recorders.draw(overview.recorders);
    // A row must not move away from a pointer that is aiming at it, or from the keyboard.
    const isAiming = performance.now() < this.aimingUntilMs ||
                     document.querySelector('#processes :focus-visible');
    this.drawProcesses(isFirstRanking || !isAiming);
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

  /** @param {number} pid */
  loadOf(pid) {
    const load = this.loads.get(pid);
    return load ? load.own + load.children : 0;
  }

  /** @param {Process} process */
  rowFor({pid, comm, command, cgroup, rss_bytes}) {
    let row = this.rows.get(pid);
    if (!row) {
      row = part('li', document.importNode(pick('#process', HTMLTemplateElement).content, true));
      row.dataset.pid = `${pid}`;
      part('button', row).addEventListener('click', () => this.choose(pid));
    }
    const load = this.loads.get(pid), total = this.loadOf(pid), button = part('button', row);
    part('.comm', row).textContent = comm;
    part('.command', row).textContent = command ? `${pid} · ${command}` : `${pid}`;
    part('.cpu', row).textContent = load ? `${total.toFixed(1)}%` : '…';
    part('.memory', row).textContent = load && load.children > Math.max(load.own, 1)
                                           ? 'in brief children'
                                       : rss_bytes ? formatBytes(rss_bytes)
                                                   : '';
    row.className = total ? '' : 'idle';
    button.title = [ command, cgroup ].filter(Boolean).join('\n');
    button.style.setProperty('--load', `${Math.min(total, 100)}%`);
    button.setAttribute('aria-current', `${pid === this.chosenPid}`);
    return row;
  }

  /**
   * Brings the rows up to date where they are. New ones go last.
   * @param {Process[]} matching
   */
  redrawInPlace(matching) {
    const alive = new Map(matching.map(each => [each.pid, each]));
    for (const [pid, row] of this.rows) {
      const process = alive.get(pid);
      if (process) {
        this.rowFor(process);
      } else {
        row.className = 'exited';
        part('.cpu', row).textContent = 'exited';
        part('.memory', row).textContent = '';
      }
    }
    const added = matching.filter(({pid}) => !this.rows.has(pid));
    for (const process of added.slice(0, Math.max(0, MAX_ROWS - this.rows.size)))
      this.rows.set(process.pid, part('#processes').appendChild(this.rowFor(process)));
  }

  /** @param {boolean} mayReorder */
  drawProcesses(mayReorder) {
    const filter = pick('#filter', HTMLInputElement).value.trim().toLowerCase();
    const matching =
        (this.overview?.processes ?? [])
            .filter(({pid, comm, command, cgroup}) =>
                        `${pid} ${comm} ${command} ${cgroup}`.toLowerCase().includes(filter))
            .sort((a, b) => this.loadOf(b.pid) - this.loadOf(a.pid) || b.cpu_ns - a.cpu_ns ||
                            a.pid - b.pid);
    if (!mayReorder) {
      this.redrawInPlace(matching);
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
