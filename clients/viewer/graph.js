// The flame graph on a canvas the size of the window. It lays out only the frames that are wide
// enough to see, and draws only the rows in view.
'use strict';

const ROW_HEIGHT = 20;
const NARROWEST_FRAME = 0.8;
const LABEL_PADDING = 5;
const ROWS_AHEAD = 4;
// What takes longer is laid out over several frames, from the top down.
const LAYOUT_MS = 30;
const NARROWEST_LEAD = 2;
// There can be thousands of narrower ones, and each change of colour takes time.
const NARROWEST_SHADED = 4;

/** @typedef {{node: CallNode, x: number, width: number}} Box */
/**
 * @typedef {{count: number, x: number, width: number}} Rest of a frame's children: the narrow ones
 */

class Graph {
  /**
   * @param {HTMLElement} scroller
   * @param {HTMLElement} extent
   * @param {HTMLCanvasElement} canvas
   * @param {Explorer} explorer
   */
  constructor(scroller, extent, canvas, explorer) {
    this.explorer = explorer;
    this.scroller = scroller;
    this.extent = extent;
    this.canvas = canvas;
    this.context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
    /** @type {Box[][]} by depth, left to right */
    this.rows = [];
    /** @type {Rest[][]} by depth */
    this.rests = [];
    this.isComplete = true;
    /** @type {CallNode?} the frame that fills the width */
    this.zoomed = null;
    /** @type {CallNode?} the frame under the pointer or the arrow keys */
    this.current = null;
    /** @type {Theme} */
    this.theme = 'light';
    this.colour = '';
    this.isDrawPending = false;
    scroller.addEventListener('scroll', () => this.redraw());
    new ResizeObserver(() => this.layOut()).observe(scroller);
  }

  /** @param {CallNode?} node */
  zoom(node) {
    this.zoomed = node;
    this.layOut();
  }

  layOut() {
    const width = this.extent.clientWidth;
    this.rows = this.zoomed?.path().map(node => [{node, x : 0, width}]) ?? [];
    this.rests = [];
    this.isComplete = !this.zoomed;
    this.redraw();
  }

  /** @param {number} scale pixels for a unit of weight */
  addRow(scale) {
    const {view} = this.explorer, row = [], rests = [];
    for (const {node, x : left} of this.rows[this.rows.length - 1]) {
      let x = left, count = 0;
      for (const child of view.children(node, NARROWEST_FRAME / scale)) {
        const width = view.weigh(child) * scale;
        if (width >= NARROWEST_FRAME) {
          row.push({node : child, x, width});
          x += width;
          count++;
        }
      }
      if (count < node.childCount)
        rests.push(
            {count : node.childCount - count, x, width : left + node.childWeight * scale - x});
    }
    this.rests[this.rows.length] = rests;
    this.isComplete = !row.length;
    if (row.length || rests.length)
      this.rows.push(row);
  }

  /**
   * Lays out rows until they reach past the window and the current frame. False if time ran out.
   */
  extend() {
    const {view, forest} = this.explorer, untilMs = performance.now() + LAYOUT_MS;
    const bottom = (this.scroller.scrollTop + this.scroller.clientHeight) / ROW_HEIGHT;
    const wanted = Math.max(bottom, this.current?.depth ?? 0) + ROWS_AHEAD;
    const scale = this.zoomed ? this.rows[0][0].width / view.weigh(this.zoomed) : 0;
    const isDone = () => this.isComplete || this.rows.length >= wanted;
    while (!isDone() && performance.now() < untilMs)
      this.addRow(scale);
    const rows = this.isComplete ? this.rows.length : forest.depth + Number(view.byThread);
    this.extent.style.height = `${Math.max(rows, this.rows.length) * ROW_HEIGHT}px`;
    return isDone();
  }

  /** @param {number} clientX @param {number} clientY */
  nodeAt(clientX, clientY) {
    const {left, top} = this.canvas.getBoundingClientRect();
    const row = this.rows[Math.floor((clientY - top + this.scroller.scrollTop) / ROW_HEIGHT)];
    const x = clientX - left;
    return row?.find(box => x >= box.x && x < box.x + box.width)?.node ?? null;
  }

  /**
   * Where an arrow key leads from the current frame.
   * @param {string} key
   */
  neighbour(key) {
    this.extend();
    const from = this.current;
    const row = from && this.rows[from.depth] || [];
    const index = row.findIndex(box => box.node === from);
    if (!from || index < 0)
      return this.zoomed;
    if (key === 'ArrowUp')
      return from.parent ?? from;
    if (key !== 'ArrowDown')
      return row[index + (key === 'ArrowLeft' ? -1 : 1)]?.node ?? from;
    const below = (this.rows[from.depth + 1] ?? []).filter(box => box.node.parent === from);
    return below.sort((a, b) => b.width - a.width)[0]?.node ?? from;
  }

  /** @param {CallNode} node */
  scrollTo(node) {
    this.extent.style.height =
        `${Math.max(this.extent.clientHeight, (node.depth + 2) * ROW_HEIGHT)}px`;
    const top = node.depth * ROW_HEIGHT, {scrollTop, clientHeight} = this.scroller;
    this.scroller.scrollTop =
        Math.min(Math.max(scrollTop, top + 2 * ROW_HEIGHT - clientHeight), top - ROW_HEIGHT);
  }

  redraw() {
    if (this.isDrawPending)
      return;
    this.isDrawPending = true;
    requestAnimationFrame(() => {
      this.isDrawPending = false;
      const isDone = this.extend();
      this.draw();
      this.scroller.setAttribute('aria-busy', String(!isDone));
      if (!isDone)
        this.redraw();
    });
  }

  draw() {
    const {canvas, context, scroller} = this;
    const height = Math.min(scroller.clientHeight, this.extent.clientHeight);
    canvas.style.height = `${height}px`;
    canvas.width = Math.round(this.extent.clientWidth * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    this.colour = '';
    context.font = `11.5px ${getComputedStyle(canvas).getPropertyValue('--code')}`;
    const characterWidth = context.measureText('0').width, top = Math.round(scroller.scrollTop);
    const {sampling, matches, leads} = this.explorer,
                              brush = {characterWidth, sampling, matches, leads};
    const end = Math.min(this.rows.length, Math.ceil((top + height) / ROW_HEIGHT));
    for (let depth = Math.max(0, Math.floor(top / ROW_HEIGHT)); depth < end; depth++) {
      const y = depth * ROW_HEIGHT - top;
      this.rests[depth]?.forEach(rest => this.drawRest(rest, y, characterWidth));
      this.rows[depth].forEach(box => this.drawBox(box, y, brush));
    }
  }

  /** @param {string} colour */
  setColour(colour) {
    if (colour !== this.colour)
      this.context.fillStyle = this.colour = colour;
  }

  /** @param {Rest} rest @param {number} y @param {number} characterWidth */
  drawRest({count, x, width}, y, characterWidth) {
    const {context} = this, theme = THEMES[this.theme];
    const label = width < 100 ? '' : `${countText(count)} narrow frame${count === 1 ? '' : 's'}`;
    this.setColour(theme.narrow);
    context.fillRect(x, y, Math.max(0, width - 1), ROW_HEIGHT - 1);
    if (!label || label.length * characterWidth >= width - 2 * LABEL_PADDING)
      return;
    this.setColour(theme.mutedLabel);
    context.fillText(label, x + LABEL_PADDING, y + 13.5);
  }

  /**
   * @param {Box} box
   * @param {number} y
   * @param {Pick<Explorer, 'sampling'|'matches'|'leads'> & {characterWidth: number}} brush
   */
  drawBox({node, x, width}, y, {characterWidth, sampling, matches, leads}) {
    const {context} = this, {frame} = node, theme = THEMES[this.theme];
    const {state, forest : {frames}} = this.explorer;
    const paint = node.depth < (this.zoomed?.depth ?? 0) ? KIND_PAINTS.root
                  : sampling.isComparison ? changePaint(sampling, node, state.ofShares)
                                          : kindPaint(frames.kinds[frame], node.inlined);
    const isMuted = matches && !matches.frames[frame];
    const shade = width < NARROWEST_SHADED ? 0.5 : shadeOf(frames.names[frame]);
    this.setColour(isMuted ? theme.muted : colourOf(paint, this.theme, shade));
    // Edges fall on device pixels, to stay sharp.
    const left = Math.round(x * devicePixelRatio) / devicePixelRatio;
    const span = Math.round((x + width) * devicePixelRatio) / devicePixelRatio - left;
    const filled = Math.max(span - (span > 2 ? 1 : 0), 1 / devicePixelRatio);
    context.fillRect(left, y, filled, ROW_HEIGHT - 1);
    // An underline leads to matches, also to those that are too narrow to be drawn.
    const lead = isMuted && leads ? leads(node) : 0;
    if (lead) {
      this.setColour(theme.markedBar);
      context.fillRect(left, y + ROW_HEIGHT - 3,
                       Math.min(filled, Math.max(lead * filled, NARROWEST_LEAD)), 2);
    }
    if (node === this.current || (frame === state.frame && state.hasTable)) {
      context.strokeStyle = theme.outline;
      context.lineWidth = node === this.current ? 1.5 : 1;
      context.strokeRect(left + 0.75, y + 0.75, Math.max(0, filled - 1.5), ROW_HEIGHT - 2.5);
    }

    const room = width - 2 * LABEL_PADDING, columns = Math.floor(room / characterWidth);
    if (columns < 4)
      return;
    this.setColour(isMuted ? theme.mutedLabel : inkOf(paint, this.theme));
    context.fillText(labelText(frames.names[frame], columns), left + LABEL_PADDING, y + 13.5,
                     room + 1);
  }
}
