// The graph, a capture under way, or why there is none. A graph stays until the next has arrived.
// The URL names it and the view within it, and the server keeps it for whoever opens that URL.
'use strict';

const GRAPH_KEY = 'sonde-graph';

/** @typedef {{id: string, html: string, warning: string}} Graph */

/**
 * The server joins sentences with bars, and gives their times in UTC.
 * @param {string} text
 */
const sentencesOf = text => text.split('|').filter(Boolean).map(
    sentence => `${sentence[0].toUpperCase()}${sentence.slice(1)}.`.replace(
        /\d{4}-\d\d-\d\d \d\d:\d\d:\d\d/g,
        time => localTime(Date.parse(`${time.replace(' ', 'T')}Z`))));

const addressFields = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** @param {Record<string, string>} fields @param {boolean} replaces */
function setAddress(fields, replaces) {
  const text = new URLSearchParams(Object.entries(fields).filter(([, value ]) => value));
  try {
    history[replaces ? 'replaceState' : 'pushState'](null, '', `#${text}`);
  } catch {
    // A browser allows only so many in a row. The next change brings the URL up to date.
  }
}

class Viewer {
  /** @param {Server} server */
  constructor(server) {
    this.server = server;
    this.request = new AbortController();
    this.graphId = '';
    /** @type {HTMLIFrameElement?} */
    this.frame = null;
    this.name = '';
    this.host = '';
    /** Whether the notice is of a failure that ends when the agent answers again. */
    this.tellsOfOutage = false;
    part('#cancel').addEventListener('click', () => {
      this.request.abort();
      this.rest();
    });
    part('#back').addEventListener('click', () => this.bringForward(false));
    part('#forward').addEventListener('click', () => this.bringForward(true));
    addEventListener('popstate', () => this.follow());
    addEventListener('message', ({source, data}) => {
      if (source && source === this.frame?.contentWindow)
        this.hear(data);
    });
  }

  /** @param {boolean} isInFront where there is room for only one of it and the list */
  bringForward(isInFront) {
    document.body.classList.toggle('viewing', isInFront);
  }

  /** @param {string} headline @param {string} detail @param {boolean} isBusy */
  say(headline, detail, isBusy) {
    this.tellsOfOutage = false;
    part('#headline').textContent = headline;
    part('#detail').textContent = detail;
    part('#progress').hidden = !isBusy;
    part('#cancel').hidden = !isBusy && !this.frame;
    part('#cancel').textContent = isBusy ? 'Cancel' : 'Dismiss';
    part('#notice').hidden = false;
  }

  rest() {
    this.say('Choose a process',
             'It is sampled for a few seconds, and its flame graph appears here.', false);
    part('#notice').hidden = Boolean(this.frame);
    if (!this.frame)
      this.bringForward(false);
  }

  /** @param {string} host */
  agentAnswers(host) {
    this.host = host;
    this.entitle();
    if (this.tellsOfOutage)
      this.rest();
  }

  entitle() {
    document.title = [ this.name, this.host, 'sonde' ].filter(Boolean).join(' · ');
  }

  /** @param {Graph?} graph */
  show(graph) {
    const save = pick('#save', HTMLAnchorElement);
    this.graphId = graph?.id ?? '';
    this.name = '';
    this.entitle();
    this.frame?.remove();
    this.frame = graph && document.createElement('iframe');
    part('#graph').hidden = part('#result').hidden = part('#forward').hidden = !graph;
    this.rest();
    URL.revokeObjectURL(save.href);
    if (!graph || !this.frame)
      return;
    // With no origin, the graph has no way to the token.
    this.frame.setAttribute('sandbox', 'allow-scripts');
    this.frame.title = 'Flame graph';
    this.frame.srcdoc = graph.html;
    part('#graph').append(this.frame);
    part('#warning')
        .replaceChildren(...sentencesOf(graph.warning)
                             .map(sentence => Object.assign(document.createElement('li'),
                                                            {textContent : sentence})));
    save.href = URL.createObjectURL(new Blob([ graph.html ], {type : 'application/octet-stream'}));
    session.set(GRAPH_KEY, JSON.stringify(graph));
  }

  /**
   * @param {{view?: string, replaces?: boolean, title?: string, fromMs?: number, toMs?: number}}
   *     news
   */
  hear({view, replaces = false, title, fromMs = 0, toMs = 0}) {
    const fields = addressFields();
    if (typeof view === 'string')
      setAddress({...fields, view}, replaces);
    if (typeof title !== 'string')
      return;
    this.name = `${title}, ${spanText(fromMs, toMs)}`;
    this.entitle();
    const words = `${this.host} ${title} ${localTime(fromMs).replace(/:/g, '')}`;
    pick('#save', HTMLAnchorElement).download =
        `${words.trim().replace(/[^\p{L}\p{N}_.]+/gu, '-').replace(/^[-.]+/, '')}.html`;
    // A window of history can be asked for again, also once the server has forgotten the graph.
    if (fields.recorder && fromMs < toMs)
      setAddress({...fields, from : `${fromMs / 1000}`, to : `${toMs / 1000}`}, true);
    this.frame?.contentWindow?.postMessage(fields.view ?? '', '*');
  }

  /** @param {string} url @param {AbortSignal} signal @returns {Promise<Graph>} */
  async fetchGraph(url, signal) {
    const response = await this.server.get(url, signal), {headers} = response;
    const id = headers.get('Sonde-Graph') ?? '', warning = headers.get('Sonde-Warning') ?? '';
    return {id, html : await response.text(), warning};
  }

  /**
   * @param {string} route @param {Record<string, string>} parameters @param {AbortSignal} signal
   */
  makeGraph(route, parameters, signal) {
    const query = new URLSearchParams({...parameters, format : 'html', keep : '1'});
    return this.fetchGraph(`debug/pprof/${route}?${query}`, signal);
  }

  /**
   * Hanging up on the request before stops its capture.
   * @param {string} headline
   * @param {string} detail
   * @param {number} seconds NaN if that is not known
   * @param {(signal: AbortSignal) => Promise<void>} work
   */
  async attend(headline, detail, seconds, work) {
    this.request.abort();
    const {signal} = this.request = new AbortController();
    this.say(headline, detail, true);
    this.bringForward(true);
    const progress = pick('#progress', HTMLProgressElement), startMs = performance.now();
    progress.removeAttribute('value');
    const timer = setInterval(() => {
      const share = (performance.now() - startMs) / 1000 / seconds;
      if (share < 1)
        progress.value = share;
      else
        progress.removeAttribute('value');
    }, 100);
    try {
      await work(signal);
    } catch (error) {
      if (signal.aborted)
        return;
      this.say(this.frame ? 'There is no new graph' : 'There is no graph', explain(error), false);
      this.tellsOfOutage = !(error instanceof Refusal) ||
                           /no agent|agent is shutting|connection to the agent/.test(error.message);
    } finally {
      clearInterval(timer);
    }
  }

  /**
   * @param {'profile'|'history'} route
   * @param {Record<string, string>} parameters
   * @param {string} headline
   * @param {string} detail
   */
  load(route, parameters, headline, detail) {
    return this.attend(headline, detail, Number(parameters.seconds), async signal => {
      const graph = await this.makeGraph(route, parameters, signal);
      setAddress({graph : graph.id, recorder : parameters.id}, false);
      this.show(graph);
    });
  }

  /** Shows what the URL names. */
  follow() {
    const fields = addressFields(), {graph : id = '', view = '', recorder, from, to} = fields;
    if (id === this.graphId) {
      this.frame?.contentWindow?.postMessage(view, '*');
      return;
    }
    /** @type {Graph?} */
    const last = JSON.parse(session.get(GRAPH_KEY) || 'null');
    if (!id || last?.id === id) {
      this.request.abort();
      this.bringForward(true);
      this.show(id ? last : null);
      return;
    }
    this.attend('Opening the graph', '', NaN, async signal => {
      const graph =
          await this.fetchGraph(`v1/graph?${new URLSearchParams({id})}`, signal).catch(error => {
            if (error instanceof Refusal && error.status === 404 && recorder && from && to)
              return this.makeGraph('history', {id : recorder, from, to}, signal);
            throw error;
          });
      // The same window may be numbered differently, so a view of the old one would mislead.
      if (graph.id !== id)
        setAddress({graph : graph.id, recorder}, true);
      this.show(graph);
    });
  }
}
