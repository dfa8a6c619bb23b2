// From a state to all that is shown for it. Each result is kept until what it depends on changes.
// Nothing here touches the document.
'use strict';

/** @template T */
class Memo {
  constructor() {
    /** @type {{keys: unknown[], value: T}?} */
    this.last = null;
  }

  /** @param {unknown[]} keys @param {() => T} make */
  get(keys, make) {
    if (!this.last?.keys.every((key, i) => key === keys[i]))
      this.last = {keys, value : make()};
    return this.last.value;
  }
}

/** @param {Shape} a @param {Shape} b */
function isSameShape(a, b) {
  return a.inverted === b.inverted && a.byThread === b.byThread;
}

class Explorer {
  /** @param {Forest} forest @param {ThreadChoices} choices @param {State} state */
  constructor(forest, choices, state) {
    this.forest = forest;
    this.choices = choices;
    this.state = state;
    this.scratch = new Scratch(forest);
    const [side] = forest.sides;
    this.waits =
        side.profile.waits && side.slots ? new Waits(side, side.slots, forest.frames) : null;
    this.memos = {
      meanwhile : /** @type {Memo<ReturnType<Waits['meanwhile']>?>} */ (new Memo()),
      sampling : /** @type {Memo<Sampling>} */ (new Memo()),
      allTime : /** @type {Memo<Weights>} */ (new Memo()),
      ranking : /** @type {Memo<Ranking>} */ (new Memo()),
      matches : /** @type {Memo<Matches|'invalid'|null>} */ (new Memo()),
      matched : /** @type {Memo<Pair?>} */ (new Memo()),
      paths : /** @type {Memo<{paths: number[][], isAll: boolean}>} */ (new Memo()),
      weights : /** @type {Memo<Weights>} */ (new Memo()),
      view : /** @type {Memo<View>} */ (new Memo()),
      leads : /** @type {Memo<((node: CallNode) => number)|null>} */ (new Memo()),
      marked : /** @type {Memo<Uint8Array?>} */ (new Memo()),
      zoomRows : /** @type {Memo<Uint8Array?>} */ (new Memo()),
    };
  }

  /** @returns {SlotRange?} */
  get range() {
    const [first, last] = this.state.range, {slots} = this.forest.sides[0];
    return slots && first <= last && last < slots.length ? {first, last} : null;
  }

  /** @returns {Wait?} */
  get wait() {
    return this.waits?.all[this.state.wait] ?? null;
  }

  /** The wait whose waker the graph is to show, if any. */
  get blamed() {
    const origin = this.state.showsWaker && this.wait ? this.waits?.all[this.wait.origin] : null;
    return origin && origin.wakerThread !== NONE ? origin : null;
  }

  get meanwhile() {
    const {blamed, waits} = this;
    return this.memos.meanwhile.get([ blamed ], () => blamed && waits && waits.meanwhile(blamed));
  }

  /** Changes with the rows that are chosen, whatever the range. */
  get rowsKey() {
    return this.blamed ? 'all' : `${this.state.threads} ${this.state.hidesIdle}`;
  }

  /** @param {boolean} isOfAllTime */
  makeSampling(isOfAllTime) {
    const {forest, choices, meanwhile, state : {threads, hidesIdle}} = this;
    const range = isOfAllTime ? null : this.range;
    return meanwhile ? new Sampling(forest, choices.flags(0), null, isOfAllTime ? {} : meanwhile)
                     : new Sampling(forest, choices.flags(threads), range,
                                    {rows : hidesIdle ? this.waits?.isNotIdle : undefined});
  }

  get sampling() {
    return this.memos.sampling.get([ this.rowsKey, this.state.range.join(), this.blamed ],
                                   () => this.makeSampling(false));
  }

  get ranking() {
    const {sampling} = this;
    return this.memos.ranking.get([ sampling ], () => new Ranking(this.forest, sampling.weights));
  }

  get search() {
    const query = this.state.query.trim();
    return this.memos.matches.get([ query ], () => {
      try {
        return query ? new Matches(this.forest, patternFor(query)) : null;
      } catch (error) {
        if (error instanceof SyntaxError)
          return 'invalid';
        throw error;
      }
    });
  }

  get matches() {
    const {search} = this;
    return search === 'invalid' ? null : search;
  }

  get matched() {
    const {matches, sampling} = this;
    return this.memos.matched.get([ matches, sampling ],
                                  () => matches && matches.sum(sampling.weights));
  }

  get matchedPaths() {
    const {matches, sampling} = this, {byThread} = this.state;
    return this.memos.paths.get([ matches, sampling, byThread ],
                                () => matches?.paths(sampling.weights, byThread) ??
                                      {paths : [], isAll : true});
  }

  /** The zooms that were made in views of other shapes, and the path of that in this view. */
  get zooms() {
    const {zooms} = this.state, last = zooms[zooms.length - 1];
    return last && isSameShape(last, this.state) ? {outer : zooms.slice(0, -1), path : last.path}
                                                 : {outer : zooms, path : []};
  }

  /**
   * For each side, a flag for each row in the zoom; null if there is nothing to leave out.
   * @param {Weights} weights
   * @param {Zoom} zoom
   */
  rowsIn(weights, zoom) {
    const view = new View(this.forest, this.scratch, weights, zoom, {now : 1, old : 1});
    const node = view.follow(zoom.path);
    return node.parent && view.rowsUnder(node);
  }

  get view() {
    const {forest, sampling, memos} = this, {outer} = this.zooms;
    const {inverted, byThread, heaviestFirst, widths, ofShares} = this.state;
    const weights =
        memos.weights.get([ sampling, zoomsText(outer) ], () => outer.reduce((all, zoom) => {
          const flags = this.rowsIn(all, zoom);
          return flags
                     ? new Weights(forest, all.rows.map((rows, side) => masked(rows, flags[side])))
                     : all;
        }, sampling.weights));
    return memos.view.get([ weights, inverted, byThread, heaviestFirst, widths, ofShares ], () => {
      const {now, old} = ofShares ? sampling.shares({now : 1, old : 1}) : {now : 1, old : 1};
      const scales = {now : widths === 'old' ? 0 : now, old : widths === 'new' ? 0 : old};
      return new View(forest, this.scratch, weights, this.state, scales, heaviestFirst);
    });
  }

  /** The frame that fills the width. A range may lack the zoom's own, which then outlasts it. */
  get zoomed() {
    const {view} = this;
    return view.weigh(view.root) ? view.follow(this.zooms.path) : null;
  }

  get leads() {
    const {matches, view} = this;
    return this.memos.leads.get([ matches, view ], () => matches && matches.leadsIn(view));
  }

  /** A flag for each row of the chosen threads, of all time, that is within every zoom. */
  get zoomRows() {
    const {sampling, memos, rowsKey} = this, {zooms} = this.state;
    return memos.zoomRows.get([ rowsKey, zoomsText(zooms) ], () => {
      if (!zooms.length)
        return null;
      const weights = memos.allTime.get(
          [ rowsKey ],
          () => (this.range || this.blamed ? this.makeSampling(true) : sampling).weights);
      return zooms.reduce((all, zoom) => both(all, this.rowsIn(weights, zoom)?.[0]),
                          sampling.rowFlags[0]);
    });
  }

  /** Of those, the rows with a match; null with neither a zoom nor a search. */
  get markedRows() {
    const {matches, zoomRows} = this;
    return this.memos.marked.get([ matches, zoomRows, this.rowsKey ], () => {
      if (!matches)
        return zoomRows;
      return both(zoomRows ?? this.sampling.rowFlags[0],
                  flagsAt(matches.covered, this.forest.sides[0].leaves));
    });
  }
}
