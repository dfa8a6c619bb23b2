// The flame graph on a canvas the size of the window. It lays out only the frames that are wide
// enough to see, and draws only the rows in view.
'use strict';

const ROW_HEIGHT = 20;
const NARROWEST_FRAME = 0.4;
const LABEL_PADDING = 5;
const ROWS_AHEAD = 80;

/** @typedef {{node: CallNode, x: number, width: number}} Box */

class Graph {
  /** @param {HTMLElement} scroller @param {HTMLElement} extent @param {HTMLCanvasElement} canvas */
  constructor(scroller, extent, canvas) {
    this.scroller = scroller;
    this.extent = extent;
    this.canvas = canvas;
    this.context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
    /** @type {Box[][]} by depth, left to right */
    this.rows = [];
    this.isComplete = true;
    this.deepest = 0;
    /** @type {CallNode?} the frame that fills the width */
    this.zoomed = null;
    /** @type {CallNode?} the frame under the pointer or the arrow keys */
    this.current = null;
    /** @type {Set<Frame>?} */
    this.matches = null;
    /** @type {Theme} */
    this.theme = 'light';
    /** @type {(node: CallNode) => number} */
    this.weigh = node => node.now;
    /** @type {(node: CallNode) => Paint} */
    this.paint = kindPaint;
    /** @type {WeakMap<Frame, number>} */
    this.shades = new WeakMap();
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
    this.isComplete = !this.zoomed;
    this.extend();
    this.redraw();
  }

  /** Lays out rows until they reach well past the window, and past the current frame. */
  extend() {
    const bottom = (this.scroller.scrollTop + this.scroller.clientHeight) / ROW_HEIGHT;
    const wanted = Math.max(bottom, this.current?.depth ?? 0) + ROWS_AHEAD;
    const scale = this.zoomed ? this.rows[0][0].width / this.weigh(this.zoomed) : 0;
    while (!this.isComplete && this.rows.length < wanted) {
      const row = [];
      for (let {node, x} of this.rows[this.rows.length - 1]) {
        for (const child of node.children) {
          const width = this.weigh(child) * scale;
          if (width >= NARROWEST_FRAME)
            row.push({node : child, x, width});
          x += width;
        }
      }
      this.isComplete = !row.length;
      if (row.length)
        this.rows.push(row);
    }
    const rows = this.isComplete ? this.rows.length : this.deepest + 1;
    this.extent.style.height = `${rows * ROW_HEIGHT}px`;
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
    const top = node.depth * ROW_HEIGHT, {scrollTop, clientHeight} = this.scroller;
    this.scroller.scrollTop =
        Math.min(Math.max(scrollTop, top + 2 * ROW_HEIGHT - clientHeight), top - ROW_HEIGHT);
    this.extend();
  }

  redraw() {
    if (this.isDrawPending)
      return;
    this.isDrawPending = true;
    requestAnimationFrame(() => {
      this.isDrawPending = false;
      this.extend();
      this.draw();
    });
  }

  draw() {
    const {canvas, context, scroller} = this;
    const height = Math.min(scroller.clientHeight, this.extent.clientHeight);
    canvas.style.height = `${height}px`;
    canvas.width = Math.round(this.extent.clientWidth * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11.5px ${getComputedStyle(canvas).getPropertyValue('--code')}`;
    const characterWidth = context.measureText('0').width;
    const top = Math.round(scroller.scrollTop);
    const first = Math.max(0, Math.floor(top / ROW_HEIGHT));
    for (const row of this.rows.slice(first, Math.ceil((top + height) / ROW_HEIGHT)))
      for (const box of row)
        this.drawBox(box, box.node.depth * ROW_HEIGHT - top, characterWidth);
  }

  /** @param {Box} box @param {number} y @param {number} characterWidth */
  drawBox({node, x, width}, y, characterWidth) {
    const {context} = this, {frame} = node, theme = THEMES[this.theme];
    const isAboveZoom = node.depth < (this.zoomed?.depth ?? 0);
    const paint = isAboveZoom ? KIND_PAINTS.root : this.paint(node);
    const isMuted = this.matches && !this.matches.has(frame);
    if (!this.shades.has(frame))
      this.shades.set(frame, shadeOf(frame.name));
    context.fillStyle =
        isMuted ? theme.muted : colourOf(paint, this.theme, this.shades.get(frame) ?? 0);
    // Edges fall on device pixels, to stay sharp.
    const left = Math.round(x * devicePixelRatio) / devicePixelRatio;
    const span = Math.round((x + width) * devicePixelRatio) / devicePixelRatio - left;
    const filled = Math.max(span - (span > 2 ? 1 : 0), 1 / devicePixelRatio);
    context.fillRect(left, y, filled, ROW_HEIGHT - 1);
    if (node === this.current) {
      context.strokeStyle = theme.outline;
      context.lineWidth = 1.5;
      context.strokeRect(left + 0.75, y + 0.75, filled - 1.5, ROW_HEIGHT - 2.5);
    }

    const room = width - 2 * LABEL_PADDING, columns = Math.floor(room / characterWidth);
    if (columns < 4)
      return;
    context.fillStyle = isMuted ? theme.mutedLabel : inkOf(paint, this.theme);
    context.fillText(labelText(frame.name, columns), left + LABEL_PADDING, y + 13.5, room + 1);
  }
}
