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
    this.threads = byId('threads', HTMLSelectElement);
    this.widths = byId('widths', HTMLSelectElement);
    this.tooltip = byId('tooltip', HTMLElement);
    this.graph = new Graph(byId('scroller', HTMLElement), byId('extent', HTMLElement),
                           byId('canvas', HTMLCanvasElement));
    /** @type {((thread: Thread) => boolean)[]} one for each option of the thread filter */
    this.filters = [];
    this.inverted = false;
    // Two builds of one program often differ in name, and would then have no path in common.
    this.byThread = this.listThreads() > 1 && !this.isComparison;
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
    this.show([]);
    this.graph.scroller.focus();
  }

  describe() {
    const profiles = this.sides.map(side => side.profile).reverse();
    const heading = byId('title', HTMLElement);
    heading.title = heading.textContent =
        profiles.map(profile => profile.title).join(' → ') || 'Profile';
    byId('summary', HTMLElement).textContent = summaryText(this.sides);
    const labels = this.isComparison ? [ 'Old: ', 'New: ' ] : [ '' ];
    byId('quality', HTMLElement).textContent =
        profiles.flatMap(({quality}, i) => quality ? [ labels[i] + quality ] : []).join('\n');
    this.widths.hidden = !this.isComparison;
  }

  /** Fills the thread filter, busiest first. Returns the number of thread names. */
  listThreads() {
    /** @type {Map<Frame, {count: number, tids: Map<number, number>}>} */
    const names = new Map();
    let total = 0;
    for (const {thread, count} of this.sides.flatMap(side => side.samples)) {
      const name = names.get(thread.frame) ?? {count : 0, tids : new Map()};
      names.set(thread.frame, name);
      name.tids.set(thread.tid, (name.tids.get(thread.tid) ?? 0) + count);
      name.count += count;
      total += count;
    }
    /** @type {(label: string, count: number, filter: (thread: Thread) => boolean) => void} */
    const add = (label, count, filter) => {
      const note = count && !this.isComparison ? ` (${percentText(count / total)})` : '';
      this.threads.append(new Option(label + note));
      this.filters.push(filter);
    };
    this.threads.replaceChildren();
    add('All threads', 0, () => true);
    for (const [frame, {count, tids}] of [...names].sort((a, b) => b[1].count - a[1].count)) {
      add(frame.name, count, thread => thread.frame === frame);
      if (tids.size > 1 && !this.isComparison)
        for (const [tid, part] of [...tids].sort((a, b) => b[1] - a[1]))
          add(`\u2003${frame.name} ${tid}`, part,
              thread => thread.frame === frame && thread.tid === tid);
    }
    return names.size;
  }

  buildTree() {
    const filter = this.filters[this.threads.selectedIndex];
    return new CallTree(this.frames, this.sides, filter, this.byThread);
  }

  /**
   * Shows the tree, zoomed as far along `path` as it still goes.
   * @param {CallNode[]} path
   */
  show(path) {
    const {graph} = this;
    const root = this.root = this.inverted ? this.tree.invert() : this.tree.root;
    const nowScale = this.widths.value === 'old' ? 0 : share(1, root.now);
    const oldScale = this.widths.value === 'new' ? 0 : share(1, root.old);
    graph.weigh = node => node.now * nowScale + node.old * oldScale;
    if (this.isComparison)
      graph.paint = node => changePaint(share(node.now, root.now), share(node.old, root.old));
    graph.deepest = this.tree.depth;
    let node = root;
    for (const {frame} of path.slice(1)) {
      const next = node.children.find(child => child.frame === frame && graph.weigh(child));
      if (!next)
        break;
      node = next;
    }
    const isEmpty = !graph.weigh(root);
    byId('empty', HTMLElement).hidden = !isEmpty;
    byId('invert', HTMLElement).setAttribute('aria-pressed', String(this.inverted));
    byId('split', HTMLElement).setAttribute('aria-pressed', String(this.byThread));
    this.zoom(isEmpty ? null : node);
    this.find();
  }

  rebuild() {
    this.tree = this.buildTree();
    this.show(this.graph.zoomed?.path() ?? []);
  }

  /** @param {CallNode?} node */
  zoom(node) {
    this.graph.zoom(node);
    byId('reset', HTMLButtonElement).disabled = !node?.parent;
    this.tooltip.hidden = true;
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
    if (!query)
      return;
    try {
      const isMatch = matcherFor(query);
      this.graph.matches = new Set(
          [...this.frames.byKey.values() ].filter(f => f.kind !== 'root' && isMatch(f.name)));
    } catch {
      output.textContent = 'not a valid regex';
      return;
    }
    const {now, old} = this.tree.matched(this.graph.matches);
    const before = this.isComparison ? `${percentText(share(old, this.root.old))} → ` : '';
    output.textContent =
        now || old ? `${before}${percentText(share(now, this.root.now))} matched` : 'no match';
  }

  /** @param {Theme} theme */
  setTheme(theme) {
    document.documentElement.dataset.theme = this.graph.theme = theme;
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
    this.show([]);
  }

  toggleThreads() {
    this.byThread = !this.byThread;
    this.rebuild();
  }

  listenToControls() {
    this.search.addEventListener('input', () => this.find());
    this.threads.addEventListener('change', () => this.rebuild());
    this.widths.addEventListener('change', () => this.show(this.graph.zoomed?.path() ?? []));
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
    graph.scroller.addEventListener('scroll', () => tooltip.hidden = true);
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
    tooltip.hidden = !node;
    if (!node)
      return;
    tooltip.replaceChildren(
        ...tooltipOf(node, figuresOf(node, this.root, this.sides, this.inverted)));
    const left = Math.min(x + 14, innerWidth - tooltip.offsetWidth - 8);
    const fitsBelow = y + tooltip.offsetHeight + 26 < innerHeight;
    const top = fitsBelow ? y + 18 : Math.max(0, y - tooltip.offsetHeight - 12);
    tooltip.style.transform = `translate(${left}px, ${top}px)`;
  }

  /** @param {string} key */
  move(key) {
    const node = this.graph.neighbour(key);
    this.graph.scroller.focus();
    this.tooltip.hidden = true;
    this.select(node);
    if (node)
      this.graph.scrollTo(node);
  }

  clearSearch() {
    this.search.value = '';
    this.find();
  }

  /**
   * What `key` does where the focus is, if anything.
   * @param {string} key
   */
  actionFor(key) {
    const {graph} = this, focused = document.activeElement;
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
      Escape : () => graph.zoomed?.parent ? this.reset() : this.clearSearch(),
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
    const action = isFind ? () => this.search.select() : isPlain && this.actionFor(event.key);
    if (!action)
      return;
    event.preventDefault();
    action();
  }
}

new Page(JSON.parse(byId('sonde-data', HTMLScriptElement).text));
