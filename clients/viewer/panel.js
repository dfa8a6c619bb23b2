// The table of functions, and below it the callers, callees and lines of the chosen one.
'use strict';

const TABLE_STEP = 100, MOST_NEIGHBOURS = 12;

class Panel {
  /** @param {Explorer} explorer @param {(change: Partial<State>) => void} update */
  constructor(explorer, update) {
    this.explorer = explorer;
    this.box = byId('panel', HTMLElement);
    this.most = TABLE_STEP;
    /** @type {Memo<void>} */
    this.table = new Memo();
    /** @type {Memo<void>} */
    this.details = new Memo();
    this.box.addEventListener('click', ({target}) => {
      const pressed = target instanceof Element && target.closest('[data-frame], [data-sort]');
      if (!(pressed instanceof HTMLElement))
        return;
      const {frame, sort} = pressed.dataset, isInDetails = Boolean(pressed.closest('#details'));
      update(sort ? {sort : explorer.state.sort === sort ? `-${sort}` : sort}
                  : {frame : Number(frame)});
      if (isInDetails)
        byId('function', HTMLElement).focus();
    });
    byId('more', HTMLElement).addEventListener('click', () => {
      this.most *= 4;
      this.show();
    });
    byId('close', HTMLElement).addEventListener('click', () => update({frame : NONE}));
  }

  get name() {
    return this.explorer.forest.frames.names[this.explorer.state.frame];
  }

  show() {
    const {explorer} = this, {hasTable, sort, ofShares, frame} = explorer.state;
    this.box.hidden = !hasTable;
    if (!hasTable)
      return;
    const {ranking, matches} = explorer;
    this.table.get([ ranking, matches, sort, ofShares, this.most ], () => this.showTable());
    this.details.get([ ranking, frame, ofShares ], () => this.showDetails());
    for (const row of byId('functions', HTMLTableElement).tBodies[0].rows)
      row.setAttribute('aria-current', String(row.dataset.frame === String(frame)));
  }

  /**
   * What a row is ranked by: in a comparison, the size of its change.
   * @returns {(now: number, old: number) => number}
   */
  get sizer() {
    const {sampling, state} = this.explorer, unit = {now : 1, old : 1};
    const scales = state.ofShares ? sampling.shares(unit) : unit;
    return (now, old) => Math.abs(now * scales.now - old * scales.old);
  }

  /** @param {Pair} pair */
  figureCell(pair) {
    const {sampling, state : {ofShares}} = this.explorer;
    const rows = sampling.figures('', pair, ofShares), cell = element('td', 'figure');
    if (sampling.isComparison) {
      const change = sampling.changeOf(pair, ofShares);
      cell.textContent =
          change ? sampling.changeText(pair, ofShares).replace(/ (samples?|points)$/, '') : '';
      cell.classList.add(sampling.isNoise(pair, ofShares) ? 'noise' : change > 0 ? 'more' : 'less');
      cell.title = rows.map(row => `${row[0]} ${row[1]} (${row[2]})`).join('\n');
    } else {
      cell.textContent = pair.now ? rows[0][1] : '';
      cell.title = sampling.briefText(pair.now);
      cell.style.setProperty('--share', `${100 * sampling.shares(pair).now}%`);
    }
    return cell;
  }

  /** @param {number} frame @param {Pair[]} pairs */
  functionRow(frame, pairs) {
    const {names, modules} = this.explorer.forest.frames;
    const button = element('button', 'name', labelText(names[frame], 44));
    button.title = [ names[frame], modules[frame] ].filter(Boolean).join('\n');
    const row =
        element('tr', '', ...pairs.map(pair => this.figureCell(pair)), element('td', '', button));
    row.dataset.frame = String(frame);
    return row;
  }

  showTable() {
    const {ranking, matches, forest : {frames}, state : {sort}} = this.explorer, {sizer} = this;
    const column = sort.replace('-', ''), sign = column === sort ? 1 : -1, {now, old} = ranking;
    /** @type {Record<string, (a: number, b: number) => number>} */
    const orders = {
      self : (a, b) =>
          sizer(now.self[b], old.self[b]) - sizer(now.self[a], old.self[a]) || orders.total(a, b),
      total : (a, b) => sizer(now.total[b], old.total[b]) - sizer(now.total[a], old.total[a]),
      name : (a, b) => frames.names[a] < frames.names[b] ? -1 : 1,
    };
    const order = column === 'total' || column === 'name' ? orders[column] : orders.self;
    const {few, passed} = firstFew(
        frames.length, frame => (!matches || matches.frames[frame]) && ranking.lists(frame),
        (a, b) => sign * order(a, b), this.most);
    const table = byId('functions', HTMLTableElement), more = byId('more', HTMLElement);
    table.tBodies[0].replaceChildren(...few.map(
        frame =>
            this.functionRow(frame, [ ranking.of('self', frame), ranking.of('total', frame) ])));
    for (const head of table.querySelectorAll('th'))
      head.setAttribute('aria-sort', head.dataset.sort !== column       ? 'none'
                                     : (column === 'name') === sign > 0 ? 'ascending'
                                                                        : 'descending');
    more.hidden = passed === few.length;
    more.textContent = `Show more of the ${countText(passed)} functions`;
  }

  /** @param {string} id @param {HTMLElement[]} rows @param {number} count */
  fill(id, rows, count) {
    const table = byId(id, HTMLTableElement);
    table.hidden = !count;
    table.tBodies[0].replaceChildren(...rows);
    table.createCaption().dataset.rest =
        count > rows.length ? `, ${rows.length} of ${countText(count)}` : '';
  }

  showDetails() {
    const {ranking, sampling, forest : {frames}, state : {frame, ofShares}} = this.explorer;
    const {sizer} = this, isChosen = frame > frames.root && frame < frames.length;
    byId('details', HTMLElement).hidden = !isChosen;
    if (!isChosen)
      return;
    const lines = ranking.linesOf(frame), name = frames.names[frame];
    byId('function', HTMLElement).textContent = shortName(name);
    byId('full-name', HTMLElement).textContent = shortName(name) === name ? '' : name;
    const words = /** @type {const} */ ([
                    [ 'Self', 'self' ], [ 'Total', 'total' ]
                  ]).map(([ label, which ]) => {
      const pair = ranking.of(which, frame),
            [ old, now, change ] = sampling.figures('', pair, ofShares);
      return sampling.isComparison ? `${label} ${old[1]} → ${now[1]} (${change[2]})`
                                   : `${label} ${old[1]} (${sampling.briefText(pair.now)})`;
    });
    byId('facts', HTMLElement).textContent =
        [...words, frames.modules[frame] ].filter(Boolean).join(' · ');

    for (const [id, {now, old}] of Object.entries(ranking.neighboursOf(frame))) {
      const {few, passed} =
          firstFew(frames.length, at => now[at] + old[at],
                   (a, b) => sizer(now[b], old[b]) - sizer(now[a], old[a]), MOST_NEIGHBOURS);
      this.fill(id, few.map(at => this.functionRow(at, [ {now : now[at], old : old[at]} ])),
                passed);
    }
    lines.sort(({total : a}, {total : b}) => sizer(b.now, b.old) - sizer(a.now, a.old));
    this.fill('lines', lines.slice(0, MOST_NEIGHBOURS).map(({place, self, total}) => {
      const cell = element('td', 'place', place.slice(place.lastIndexOf('/') + 1));
      cell.title = place;
      return element('tr', '', this.figureCell(self), this.figureCell(total), cell);
    }),
              lines.length);
  }
}
