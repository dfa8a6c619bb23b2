// The list of recorders, each with what it holds and a form for a window of that.
'use strict';

/**
 * @typedef {{id: string, recording: boolean, oldest_unix_ns: number, newest_unix_ns: number}}
 * Recorder
 */

class Recorders {
  /** @param {Viewer} viewer */
  constructor(viewer) {
    this.viewer = viewer;
    /** @type {Map<string, HTMLElement>} Kept between refreshes, as someone may be typing in one. */
    this.rows = new Map();
  }

  /** @param {string} id */
  makeRow(id) {
    const row =
        part('li', document.importNode(pick('#recorder', HTMLTemplateElement).content, true));
    /** @param {Record<string, string>} window @param {string} words */
    const show = (window, words) =>
        this.viewer.load('history', {id, ...window}, `Reading the recorder ${id}`, words);
    part('.id', row).textContent = `Recorder ${id}`;
    for (const button of row.querySelectorAll('button')) {
      const {last} = button.dataset;
      if (last)
        button.addEventListener('click', () => show({last}, `The last ${last}`));
    }
    part('form', row).addEventListener('submit', event => {
      event.preventDefault();
      const [fromMs, toMs] =
          [...row.querySelectorAll('input') ].map(({value}) => new Date(value).getTime());
      show({from : `${fromMs / 1000}`, to : `${toMs / 1000}`}, spanText(fromMs, toMs));
    });
    part('form', row).addEventListener('input', () => row.classList.add('edited'));
    return row;
  }

  /** @param {Recorder[]} recorders */
  draw(recorders) {
    const before = [...this.rows.keys() ].join();
    this.rows = new Map(recorders.map(({id}) => [id, this.rows.get(id) ?? this.makeRow(id)]));
    if (before !== [...this.rows.keys() ].join())
      part('#recorders').replaceChildren(...this.rows.values());
    for (const {id, recording, oldest_unix_ns, newest_unix_ns} of recorders) {
      const row = this.rows.get(id) ?? this.makeRow(id);
      const oldestMs = oldest_unix_ns / 1e6, newestMs = newest_unix_ns / 1e6;
      part('.id', row).classList.toggle('stopped', !recording);
      part('.id', row).title = recording ? 'Recording' : 'Not recording';
      part('summary', row).textContent =
          oldestMs ? `Holds ${spanText(oldestMs, newestMs)}` : 'Holds nothing yet';
      if (oldestMs && !row.matches('.edited, :focus-within'))
        row.querySelectorAll('input').forEach(
            (input, at) => input.value =
                localTime(at ? newestMs + 999 : oldestMs).replace(' ', 'T'));
    }
  }
}
