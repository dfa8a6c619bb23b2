// What the pointer and the keys do. This file comes last, and starts the page.
'use strict';

class Controls {
  /** @param {Page} page */
  constructor(page) {
    this.page = page;
    const {graph, search, threads, widths, tooltip, panel} = page;
    search.addEventListener('input', () => page.update({query : search.value}, 'typing'));
    threads.select.addEventListener('change',
                                    () => page.update({threads : threads.select.selectedIndex}));
    widths.addEventListener('change', () => page.update({widths : widths.value}));
    /** @type {Record<string, () => void>} */
    const buttons = {
      ...Object.fromEntries(TOGGLES.map(([ id, key ]) => [id, () => this.toggle(key)])),
      reset : () => page.update({zooms : [], frame : NONE}),
      theme : () => page.setTheme(graph.theme === 'dark' ? 'light' : 'dark'),
      next : () => page.stepThroughMatches(1),
      previous : () => page.stepThroughMatches(-1),
      copy : () => this.copyCurrent(),
      'copy-function' : () => copyText(panel.name, byId('copy-function', HTMLElement)),
      'find-function' : () =>
          page.update({query : `/^${escapeForPattern(panel.name)}$/`, zooms : []}),
    };
    for (const [id, press] of Object.entries(buttons))
      byId(id, HTMLElement).addEventListener('click', press);

    graph.canvas.addEventListener('mousemove', event => page.hover(event.clientX, event.clientY));
    graph.canvas.addEventListener('mouseleave', () => page.hover(-1, -1));
    graph.canvas.addEventListener('click',
                                  event => page.zoom(graph.nodeAt(event.clientX, event.clientY)));
    graph.scroller.addEventListener('scroll', () => tooltip.hide());
    document.addEventListener('keydown', event => this.onKey(event));
  }

  /** @param {typeof TOGGLES[number][1]} key */
  toggle(key) {
    this.page.update({[key] : !this.page.state[key]});
  }

  copyCurrent() {
    const {graph, forest} = this.page, node = graph.current ?? graph.zoomed;
    if (node)
      copyText(forest.frames.names[node.frame], byId('copy', HTMLElement));
  }

  /** @param {string} key */
  move(key) {
    const {page} = this, {graph} = page, node = graph.neighbour(key);
    graph.scroller.focus();
    page.tooltip.hide();
    page.select(node);
    if (node)
      graph.scrollTo(node);
  }

  /**
   * Undoes the zoom, or else the view of a waker, the selected wait, the range, or else the
   * search.
   */
  undo() {
    const {zooms, range, showsWaker, wait} = this.page.state;
    this.page.update(zooms.length    ? {zooms : [], frame : NONE}
                     : showsWaker    ? {showsWaker : false}
                     : wait !== NONE ? {wait : NONE}
                     : range.length  ? {range : []}
                                     : {query : ''});
  }

  /**
   * What a key does where the focus is, if anything.
   * @param {KeyboardEvent} event
   */
  actionFor(event) {
    const {page} = this, {graph, timeline, search} = page;
    const {key, shiftKey} = event, focused = document.activeElement;
    const inTimeline = focused === timeline?.strip && timeline.picker.actionFor(event);
    const inLanes = focused === page.lanes?.scroller && page.lanes.actionFor(event);
    if (inTimeline || inLanes)
      return inTimeline || inLanes;
    const step = () => page.stepThroughMatches(shiftKey ? -1 : 1);
    /** @type {Record<string, () => void>} */
    const inSearch = {
      Enter : step,
      ArrowDown : () => graph.scroller.focus(),
      Escape : () => {
        page.update({query : ''});
        graph.scroller.focus();
      },
    };
    /** @type {Record<string, () => void>} */
    const elsewhere = {
      '/' : () => search.select(),
      i : () => this.toggle('inverted'),
      t : () => this.toggle('byThread'),
      h : () => this.toggle('heaviestFirst'),
      f : () => this.toggle('hasTable'),
      l : () => this.toggle('hasLanes'),
      n : step,
      c : () => this.copyCurrent(),
      Escape : () => this.undo(),
      Backspace : () => page.zoomOut(),
    };
    if (focused === search)
      return inSearch[key];
    if (focused instanceof HTMLSelectElement)
      return undefined;
    if (key.startsWith('Arrow'))
      return focused?.closest('#panel, #waits') ? undefined : () => this.move(key);
    if (key === 'Enter' && !focused?.matches('button, summary'))
      return () => page.zoom(graph.current ?? graph.zoomed);
    return elsewhere[key.length === 1 ? key.toLowerCase() : key];
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    // The browser's own search cannot see into a canvas.
    const isFind = (event.ctrlKey || event.metaKey) && event.key === 'f';
    const isPlain = !event.ctrlKey && !event.metaKey && !event.altKey;
    const action = isFind ? () => this.page.search.select() : isPlain && this.actionFor(event);
    if (!action)
      return;
    event.preventDefault();
    action();
  }
}

/**
 * A page in a sandbox, or from plain HTTP, has no navigator.clipboard.
 * @param {string} text
 * @param {HTMLElement} button says that it was done
 */
function copyText(text, button) {
  document.addEventListener('copy', event => {
    event.clipboardData?.setData('text/plain', text);
    event.preventDefault();
    button.classList.add('done');
    setTimeout(() => button.classList.remove('done'), 1500);
  }, {once : true});
  document.execCommand('copy');
}

{
  const {profile, old} = JSON.parse(byId('sonde-data', HTMLScriptElement).text);
  new Controls(new Page({profile, old}));
}
