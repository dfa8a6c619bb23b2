// The page's controls.
'use strict';

/** @template {HTMLElement} T @param {string} id @param {new() => T} type @returns {T} */
function byId(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type))
    throw new Error(`the page has no ${id}`);
  return found;
}

/**
 * Plain text in any letter case, or a regular expression between slashes.
 * @param {string} query
 * @returns {(name: string) => boolean}
 */
function matcherFor(query) {
  const [, source, flags] = /^\/(.+)\/(i?)$/.exec(query) ?? [];
  if (!source)
    return name => name.toLowerCase().includes(query.toLowerCase());
  const pattern = new RegExp(source, flags);
  return name => pattern.test(name);
}

class Page {
  /** @param {{profile: Profile, old?: Profile}} data */
  constructor({profile, old}) {
    this.frames = new Frames();
    this.sides = (old ? [ profile, old ] : [ profile ]).map(each => new Side(each, this.frames));
    this.isComparison = Boolean(old);
    this.search = byId('search', HTMLInputElement);
    this.threads = new ThreadFilter(byId('threads', HTMLSelectElement), this.sides);
    this.widths = byId('widths', HTMLSelectElement);
    this.tooltip = new Tooltip(byId('tooltip', HTMLElement));
    this.graph = new Graph(byId('scroller', HTMLElement), byId('extent', HTMLElement),
                           byId('canvas', HTMLCanvasElement));
    const {slots} = this.sides[0];
    this.timeline =
        slots && new Timeline(profile, slots, this.tooltip, range => this.setRange(range));
    /** @type {Frame[]} the zoom, below the root. It outlasts a range that has none of it. */
    this.path = [];
    this.inverted = false;
    // Two builds of one program often differ in name, and would then have no path in common.
    this.byThread = this.threads.nameCount > 1 && !this.isComparison;
    this.tree = this.buildTree();
    this.root = this.tree.root;
    this.paints =
        this.isComparison ? new Set(CHANGE_PAINTS) : new Set(this.tree.nodes.map(kindPaint));

    this.describe();
    this.listenToControls();
    this.listenToPointer();
    document.addEventListener('keydown', event => this.onKey(event));
    const dark = matchMedia('(prefers-color-scheme: dark)');
    dark.addEventListener('change', () => this.setTheme(dark.matches ? 'dark' : 'light'));
    this.setTheme(dark.matches ? 'dark' : 'light');
    this.show();
    this.find();
    this.graph.scroller.focus();
  }

  describe() {
    const profiles = this.sides.map(side => side.profile).reverse();
    const heading = byId('title', HTMLElement);
    heading.title = heading.textContent =
        profiles.map(profile => profile.title).join(' → ') || 'Profile';
    byId('summary', HTMLElement).textContent = summaryText(this.sides, false);
    const hosts = new Set(profiles.map(profile => profile.host).filter(Boolean));
    const host = byId('host', HTMLElement);
    host.textContent = [...hosts ].join(' → ');
    host.hidden = !hosts.size;
    const labels = this.isComparison ? [ 'Old: ', 'New: ' ] : [ '' ];
    byId('quality', HTMLElement).textContent =
        profiles.flatMap(({quality}, i) => quality ? [ labels[i] + quality ] : []).join('\n');
    this.widths.hidden = !this.isComparison;
  }

  buildTree() {
    const tree = new CallTree(this.frames, this.sides, this.threads.chosen, this.byThread);
    this.timeline?.show(tree.parts[0].samples);
    return tree;
  }

  /** Shows the tree, zoomed as far along the path as it still goes. */
  show() {
    const {graph} = this;
    const root = this.root = this.inverted ? this.tree.invert() : this.tree.root;
    const nowScale = this.widths.value === 'old' ? 0 : share(1, root.now);
    const oldScale = this.widths.value === 'new' ? 0 : share(1, root.old);
    graph.weigh = node => node.now * nowScale + node.old * oldScale;
    if (this.isComparison)
      graph.paint = node => changePaint(share(node.now, root.now), share(node.old, root.old));
    graph.deepest = this.tree.depth;
    let node = root;
    for (const frame of this.path) {
      const next = node.children.find(child => child.frame === frame && graph.weigh(child));
      if (!next)
        break;
      node = next;
    }
    const isEmpty = !graph.weigh(root);
    byId('empty', HTMLElement).hidden = !isEmpty;
    byId('invert', HTMLElement).setAttribute('aria-pressed', String(this.inverted));
    byId('split', HTMLElement).setAttribute('aria-pressed', String(this.byThread));
    this.showZoom(isEmpty ? null : node);
    this.showMatched();
  }

  /** Shows another view, and drops the part of the zoom that it lacks. */
  reshow() {
    this.show();
    this.zoom(this.graph.zoomed);
  }

  rebuild() {
    this.tree = this.buildTree();
    this.reshow();
  }

  /** @param {SlotRange?} range */
  setRange(range) {
    this.sides[0].select(range);
    this.tree.weigh();
    this.threads.showShares();
    byId('summary', HTMLElement).textContent = summaryText(this.sides, Boolean(range));
    byId('empty', HTMLElement).textContent =
        `There are no samples in this ${range ? 'range' : 'profile'}.`;
    this.show();
  }

  /** Highlights what is searched for, within what is zoomed into. */
  markTimeline() {
    const {path, timeline} = this, {matches} = this.graph;
    const names =
        [ matches && this.search.value.trim(), path[path.length - 1]?.name ].filter(Boolean);
    timeline?.mark(names.length ? this.tree.samplesUnder(path, this.inverted, matches) : null,
                   names.join(' in '));
  }

  /** @param {CallNode?} node */
  zoom(node) {
    this.path = node?.path().slice(1).map(({frame}) => frame) ?? [];
    this.showZoom(node);
    this.markTimeline();
  }

  /** @param {CallNode?} node */
  showZoom(node) {
    this.graph.zoom(node);
    byId('reset', HTMLButtonElement).disabled = !this.path.length;
    this.tooltip.hide();
    this.select(node?.parent ? node : null);
    if (node)
      this.graph.scrollTo(node);
  }

  reset() {
    this.zoom(this.graph.zoomed && this.root);
  }

  /** @param {CallNode?} node */
  select(node) {
    this.graph.current = node;
    this.graph.redraw();
    const shown = node ?? this.graph.zoomed;
    const figures = shown ? figuresOf(shown, this.root, this.sides, this.inverted) : [];
    const words =
        figures.map(([ label, part, amount ]) => `${label} ${part}${amount && ` (${amount})`}`);
    byId('status', HTMLElement).textContent = [ shown?.frame.name, ...words ].join(' · ');
  }

  find() {
    const query = this.search.value.trim(), output = byId('matched', HTMLElement);
    this.graph.matches = null;
    this.graph.redraw();
    output.textContent = '';
    try {
      const isMatch = matcherFor(query);
      if (query)
        this.graph.matches = new Set(
            [...this.frames.byKey.values() ].filter(f => f.kind !== 'root' && isMatch(f.name)));
    } catch {
      output.textContent = 'not a valid regex';
    }
    this.showMatched();
    this.markTimeline();
  }

  showMatched() {
    if (!this.graph.matches)
      return;
    const {now, old} = this.tree.matched(this.graph.matches);
    const before = this.isComparison ? `${percentText(share(old, this.root.old))} → ` : '';
    byId('matched', HTMLElement).textContent =
        now || old ? `${before}${percentText(share(now, this.root.now))} matched` : 'no match';
  }

  /** @param {Theme} theme */
  setTheme(theme) {
    document.documentElement.dataset.theme = this.graph.theme = theme;
    this.timeline?.setTheme(theme);
    this.graph.redraw();
    const paints = [...Object.values(KIND_PAINTS), ...CHANGE_PAINTS ];
    const entries = paints.filter(paint => paint.legend && this.paints.has(paint)).map(paint => {
      const swatch = element('span', 'swatch');
      swatch.style.background = colourOf(paint, theme, 0.5);
      return element('li', '', swatch, paint.legend ?? '');
    });
    byId('legend', HTMLElement).replaceChildren(...entries);
  }

  toggleInverted() {
    this.inverted = !this.inverted;
    this.path = [];
    this.reshow();
  }

  toggleThreads() {
    this.byThread = !this.byThread;
    this.rebuild();
  }

  listenToControls() {
    this.search.addEventListener('input', () => this.find());
    this.threads.select.addEventListener('change', () => this.rebuild());
    this.widths.addEventListener('change', () => this.reshow());
    byId('invert', HTMLElement).addEventListener('click', () => this.toggleInverted());
    byId('split', HTMLElement).addEventListener('click', () => this.toggleThreads());
    byId('reset', HTMLElement).addEventListener('click', () => this.reset());
    byId('theme', HTMLElement)
        .addEventListener('click',
                          () => this.setTheme(this.graph.theme === 'dark' ? 'light' : 'dark'));
  }

  listenToPointer() {
    const {graph, tooltip} = this;
    graph.canvas.addEventListener('mousemove', event => this.hover(event.clientX, event.clientY));
    graph.canvas.addEventListener('mouseleave', () => this.hover(-1, -1));
    graph.scroller.addEventListener('scroll', () => tooltip.hide());
    graph.canvas.addEventListener('click', event => {
      const node = graph.nodeAt(event.clientX, event.clientY);
      if (node)
        this.zoom(node);
    });
  }

  /** @param {number} x @param {number} y */
  hover(x, y) {
    const {graph, tooltip} = this;
    const node = graph.nodeAt(x, y);
    if (node !== graph.current)
      this.select(node);
    graph.canvas.style.cursor = node ? 'pointer' : '';
    if (node)
      tooltip.show(x, y, tooltipOf(node, figuresOf(node, this.root, this.sides, this.inverted)));
    else
      tooltip.hide();
  }

  /** @param {string} key */
  move(key) {
    const node = this.graph.neighbour(key);
    this.graph.scroller.focus();
    this.tooltip.hide();
    this.select(node);
    if (node)
      this.graph.scrollTo(node);
  }

  clearSearch() {
    this.search.value = '';
    this.find();
  }

  /** Undoes the zoom, or else the range, or else the search. */
  undo() {
    if (this.path.length)
      this.reset();
    else if (this.timeline?.picker.range)
      this.timeline.picker.clear();
    else
      this.clearSearch();
  }

  /**
   * What a key does where the focus is, if anything.
   * @param {KeyboardEvent} event
   */
  actionFor(event) {
    const {graph, timeline} = this, {key} = event, focused = document.activeElement;
    const inTimeline = focused === timeline?.strip && timeline.picker.actionFor(event);
    if (inTimeline)
      return inTimeline;
    /** @type {Record<string, () => void>} */
    const inSearch = {
      Enter : () => graph.scroller.focus(),
      Escape : () => {
        this.clearSearch();
        graph.scroller.focus();
      },
    };
    /** @type {Record<string, () => void>} */
    const elsewhere = {
      '/' : () => this.search.select(),
      i : () => this.toggleInverted(),
      t : () => this.toggleThreads(),
      Escape : () => this.undo(),
      Backspace : () => this.zoom(graph.zoomed?.parent ?? graph.zoomed),
    };
    if (focused === this.search)
      return inSearch[key];
    if (focused instanceof HTMLSelectElement)
      return undefined;
    if (key.startsWith('Arrow'))
      return () => this.move(key);
    if (key === 'Enter' && !(focused instanceof HTMLButtonElement))
      return () => this.zoom(graph.current ?? graph.zoomed);
    return elsewhere[key.length === 1 ? key.toLowerCase() : key];
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    // The browser's own search cannot see into a canvas.
    const isFind = (event.ctrlKey || event.metaKey) && event.key === 'f';
    const isPlain = !event.ctrlKey && !event.metaKey && !event.altKey;
    const action = isFind ? () => this.search.select() : isPlain && this.actionFor(event);
    if (!action)
      return;
    event.preventDefault();
    action();
  }
}

new Page(JSON.parse(byId('sonde-data', HTMLScriptElement).text));
