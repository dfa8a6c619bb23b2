// The page: every control changes the state, and the state is then shown.
'use strict';

// Below this width the table covers the graph, so it starts closed.
const TABLE_BESIDE_GRAPH = '(min-width: 1000px)';
const TOGGLES = /** @type {const} */ ([
  [ 'split', 'byThread' ], [ 'invert', 'inverted' ], [ 'heavy', 'heaviestFirst' ],
  [ 'shares', 'ofShares' ], [ 'table', 'hasTable' ], [ 'lanes', 'hasLanes' ],
  [ 'idle', 'hidesIdle' ]
]);

class Page {
  /** @param {{profile: Profile, old?: Profile}} data */
  constructor({profile, old}) {
    const forest = this.forest = new Forest(old ? [ profile, old ] : [ profile ]);
    const choices = new ThreadChoices(forest), {slots} = forest.sides[0];
    const wide = matchMedia(TABLE_BESIDE_GRAPH);
    this.isComparison = Boolean(old);
    /** @type {State} */
    this.defaults = {
      zooms : [],
      inverted : false,
      // Two builds of one program often differ in name, and would then have no path in common.
      byThread : choices.nameCount > 1 && !old,
      heaviestFirst : false,
      ofShares : Boolean(old && profile.compares_shares),
      widths : 'both',
      query : '',
      threads : 0,
      range : [],
      frame : NONE,
      sort : 'self',
      hasTable : wide.matches,
      hasLanes : true,
      hidesIdle : false,
      wait : NONE,
      showsWaker : false,
    };
    wide.addEventListener('change', () => {
      this.defaults = {...this.defaults, hasTable : wide.matches};
      this.show(parseState(this.address.text, this.defaults));
    });
    this.address = new Address(text => this.show(parseState(text, this.defaults)));
    this.explorer = new Explorer(forest, choices, this.defaults);
    this.search = byId('search', HTMLInputElement);
    this.threads = new ThreadList(byId('threads', HTMLSelectElement), choices);
    this.widths = byId('widths', HTMLSelectElement);
    this.tooltip = new Tooltip(byId('tooltip', HTMLElement));
    this.graph = new Graph(byId('scroller', HTMLElement), byId('extent', HTMLElement),
                           byId('canvas', HTMLCanvasElement), this.explorer);
    this.panel = new Panel(this.explorer, change => this.update(change));
    this.timeline = slots && new Timeline(profile, slots, this.tooltip, (range, gesture) => {
                      this.update({range : range ? [ range.first, range.last ] : []}, gesture);
                    });
    const {waits} = this.explorer;
    this.lanes = waits && new Lanes(waits, this.tooltip, change => this.update(change));
    this.waitDetails =
        waits && new WaitDetails(waits, this.explorer, change => this.update(change));
    /** @type {Record<'sampling'|'bars'|'marks'|'graph', Memo<void>>} */
    this.shown = {sampling : new Memo(), bars : new Memo(), marks : new Memo(), graph : new Memo()};

    this.describe();
    const dark = matchMedia('(prefers-color-scheme: dark)');
    dark.addEventListener('change', () => this.setTheme(dark.matches ? 'dark' : 'light'));
    this.setTheme(dark.matches ? 'dark' : 'light');
    this.show(parseState(this.address.text, this.defaults));
    // A page around this one may be in the middle of a reader's typing.
    if (this.address.isEmbedded)
      this.address.introduce(profile);
    else
      this.graph.scroller.focus();
  }

  get state() {
    return this.explorer.state;
  }

  describe() {
    const profiles = this.forest.sides.map(side => side.profile).reverse();
    const heading = byId('title', HTMLElement);
    heading.title = heading.textContent =
        profiles.map(profile => profile.title).join(' → ') || 'Profile';
    const hosts = new Set(profiles.map(profile => profile.host).filter(Boolean));
    const host = byId('host', HTMLElement);
    host.textContent = [...hosts ].join(' → ');
    host.hidden = !hosts.size;
    const labels = this.isComparison ? [ 'Old: ', 'New: ' ] : [ '' ];
    byId('quality', HTMLElement).textContent =
        profiles.flatMap(({quality}, i) => quality ? [ labels[i] + quality ] : []).join('\n');
    this.widths.hidden = byId('shares', HTMLElement).hidden = !this.isComparison;
    byId('lanes', HTMLElement).hidden = byId('idle', HTMLElement).hidden = !this.lanes;
    byId('panel', HTMLElement).classList.toggle('comparison', this.isComparison);
  }

  /** @param {Partial<State>} change @param {string} gesture as for Address.save */
  update(change, gesture = '') {
    const leavesWaker = [ 'range', 'threads', 'wait', 'hidesIdle' ].some(key => key in change);
    this.show({...this.state, ...leavesWaker ? {showsWaker : false} : {}, ...change});
    this.address.save(stateText(this.state, this.defaults), gesture);
  }

  /** @param {State} state */
  show(state) {
    const {explorer, shown, timeline} = this;
    explorer.state = state;
    if (this.search.value !== state.query)
      this.search.value = state.query;
    this.threads.select.selectedIndex = explorer.choices.all[state.threads] ? state.threads : 0;
    this.widths.value = state.widths;
    for (const [id, key] of TOGGLES)
      byId(id, HTMLElement).setAttribute('aria-pressed', String(state[key]));
    const {sampling, zoomed} = explorer;
    shown.sampling.get([ sampling ], () => this.showSampling());
    this.showZoomAndMatches();
    this.panel.show();
    shown.graph.get([ zoomed, explorer.view ], () => {
      this.graph.zoom(zoomed);
      this.tooltip.hide();
      this.select(zoomed?.parent ? zoomed : null);
      if (zoomed)
        this.graph.scrollTo(zoomed);
    });
    this.graph.redraw();
    byId('waits', HTMLElement).hidden = !this.lanes || !state.hasLanes;
    this.lanes?.show(explorer);
    this.waitDetails?.show(explorer);
    if (!timeline)
      return;
    timeline.showRange(explorer.range);
    shown.bars.get([ explorer.rowsKey ], () => timeline.show(sampling.rowFlags[0]));
    const names = [ explorer.matches && state.query.trim(), this.zoomName ].filter(Boolean);
    shown.marks.get([ explorer.markedRows, explorer.rowsKey ],
                    () => timeline.mark(explorer.markedRows, names.join(' in ')));
  }

  showSampling() {
    const {sampling, range, choices} = this.explorer,
                            {duration_ns, start_unix_ns} = sampling.profile;
    const {blamed, waits} = this.explorer;
    const choice = this.state.threads && !blamed ? choices.all[this.state.threads] : undefined;
    const parts = [ sampling.totalText() + (choice ? ` in ${choice.label.trim()}` : '') ];
    if (waits && this.state.hidesIdle && !blamed)
      parts.push('without idle waits');
    if (duration_ns && !this.isComparison)
      parts.push(
          `${range || blamed ? 'selected from' : 'recorded for'} ${durationText(duration_ns)}`);
    if (start_unix_ns && !this.isComparison)
      parts.push(new Date(start_unix_ns / 1e6).toLocaleString(undefined, {timeZoneName : 'short'}));
    byId('summary', HTMLElement).textContent = parts.join(' · ');
    byId('empty', HTMLElement).textContent =
        `There are no samples in this ${range || blamed ? 'range' : 'profile'}.`;
    this.threads.showShares(sampling);
  }

  get zoomName() {
    const frame = this.state.zooms.flatMap(({path}) => path).pop();
    return shortName(this.forest.frames.names[frame ?? NONE] ?? '');
  }

  showZoomAndMatches() {
    const {search, matched, sampling, zoomed, zooms} = this.explorer;
    byId('empty', HTMLElement).hidden = Boolean(zoomed);
    const reset = byId('reset', HTMLButtonElement),
          outer = zooms.outer.flatMap(({path}) => path).pop();
    reset.disabled = !this.state.zooms.length;
    const {blamed, meanwhile, waits} = this.explorer;
    byId('within', HTMLElement).textContent = [
      blamed && waits &&
          `What ${wakerText(waits, blamed)} was doing ${
              meanwhile?.isExact
                  ? 'during'
                  : 'around'} the ${timeText(blamed.durationNs)} from ${waitMoment(waits, blamed)}`,
      outer !== undefined && `Zoomed to ${shortName(this.forest.frames.names[outer] ?? '')}`,
    ].filter(Boolean).join(' · ');
    const shares = matched && (matched.now || matched.old) ? sampling.shares(matched) : null;
    const before = shares && this.isComparison ? `${percentText(shares.old)} → ` : '';
    byId('matched', HTMLElement).textContent = search === 'invalid' ? 'not a valid regex'
                                               : shares
                                                   ? `${before}${percentText(shares.now)} matched`
                                               : search ? 'no match'
                                                        : '';
    byId('steps', HTMLElement).hidden = !shares;
    byId('step', HTMLElement).textContent = '';
  }

  /** @param {CallNode?} node */
  zoom(node) {
    if (!node)
      return;
    const {inverted, byThread} = this.state, {kinds} = this.forest.frames;
    const path = node.path().slice(1).map(({frame}) => frame);
    const isFunction =
        path.length && kinds[node.frame] !== 'thread' && kinds[node.frame] !== 'state';
    this.update({
      zooms : path.length ? [...this.explorer.zooms.outer, {inverted, byThread, path} ] : [],
      frame : isFunction ? node.frame : NONE,
    });
  }

  zoomOut() {
    const {outer, path} = this.explorer.zooms, {zoomed} = this.graph;
    if (zoomed && zoomed.depth > 1)
      this.zoom(zoomed.parent);
    else
      this.update({zooms : path.length ? outer : outer.slice(0, -1)});
  }

  /**
   * Zooms to the next or the last call path that the search finds.
   * @param {1|-1} direction
   */
  stepThroughMatches(direction) {
    const {paths, isAll} = this.explorer.matchedPaths, {zooms, byThread} = this.state;
    if (!paths.length)
      return;
    const now = paths.findIndex(path => path.join() === zooms[0]?.path.join());
    const next = (Math.max(now, direction > 0 ? -1 : 0) + direction + paths.length) % paths.length;
    const path = paths[next];
    this.update({zooms : [ {inverted : false, byThread, path} ], frame : path[path.length - 1]},
                'step');
    byId('step', HTMLElement).textContent =
        `${next + 1} of ${countText(paths.length)}${isAll ? '' : '+'}`;
  }

  /** @param {CallNode} node */
  figuresOf(node) {
    const {sampling, view} = this.explorer, {ofShares} = this.state;
    if (sampling.isComparison || !node.parent)
      return sampling.figures('Total', node, ofShares);
    if (view.inverted)
      return sampling.figures(node.depth === 1 ? 'Self' : 'On this path', node, ofShares);
    return [
      ...sampling.figures('Total', node, ofShares),
      ...sampling.figures('Self', view.selfOf(node), ofShares)
    ];
  }

  /** @param {CallNode?} node */
  select(node) {
    const {graph} = this, {names, modules} = this.forest.frames, shown = node ?? graph.zoomed;
    graph.current = node;
    graph.redraw();
    const words =
        shown ? this.figuresOf(shown).map(([ label, lead, rest ]) => `${label} ${lead} (${rest})`)
              : [];
    const origin = shown ? [ modules[shown.frame], this.explorer.view.placeOf(shown) ] : [];
    byId('status', HTMLElement)
        .replaceChildren(
            element('span', 'name',
                    shown ? labelText(names[shown.frame], Math.min(90, innerWidth / 8 - 6)) : ''),
            [ '', ...words, ...origin.filter(Boolean) ].join(' · '));
    byId('copy', HTMLElement).hidden = !shown?.parent;
  }

  /** @param {number} x @param {number} y */
  hover(x, y) {
    const {graph, tooltip} = this, node = graph.nodeAt(x, y);
    if (node !== graph.current)
      this.select(node);
    graph.canvas.style.cursor = node ? 'pointer' : '';
    if (node)
      tooltip.show(x, y,
                   tooltipOf(this.forest.frames, node, this.explorer.view.placeOf(node),
                             this.figuresOf(node)));
    else
      tooltip.hide();
  }

  /** @param {Theme} theme */
  setTheme(theme) {
    document.documentElement.dataset.theme = this.graph.theme = theme;
    this.timeline?.setTheme(theme);
    this.lanes?.setTheme(theme);
    this.graph.redraw();
    /** @type {Set<string>} */
    const kinds = new Set(this.forest.frames.kinds);
    if (this.forest.sides[0].isInlined.includes(1))
      kinds.add('inlined');
    const paints = this.isComparison ? CHANGE_PAINTS
                                     : Object.entries(KIND_PAINTS)
                                           .filter(([ kind ]) => kinds.has(kind))
                                           .map(([, paint ]) => paint);
    byId('legend', HTMLElement)
        .replaceChildren(...paints.filter(({legend}) => legend).map(paint => {
          const swatch = element('span', 'swatch');
          swatch.style.background = colourOf(paint, theme, 0.5);
          return element('li', '', swatch, paint.legend ?? '');
        }));
  }
}
