// The strip above the flame graph: a bar for each slot, an axis, and the selected range.
'use strict';

const TICK_SPACING = 96;
const NARROWEST_SPACED_BAR = 5;

class Timeline {
  /**
   * @param {Profile} profile
   * @param {Slots} slots
   * @param {Tooltip} tooltip
   * @param {(range: SlotRange?, gesture: string) => void} onRange called at most once a frame
   */
  constructor(profile, slots, tooltip, onRange) {
    this.profile = profile;
    this.slots = slots;
    this.tooltip = tooltip;
    this.onRange = onRange;
    this.clock = new Clock(profile.start_unix_ns);
    this.strip = byId('strip', HTMLElement);
    this.canvas = byId('bars', HTMLCanvasElement);
    this.picker = new RangePicker(this.strip, slots, () => this.rangeChanged());
    this.totals = new Float64Array(slots.length);
    this.peak = 0;
    /** @type {Float64Array?} the part of each total that is searched for or zoomed into */
    this.marked = null;
    /** @type {Theme} */
    this.theme = 'light';
    this.isRangePending = false;

    byId('timeline', HTMLElement).hidden = false;
    this.strip.addEventListener('pointermove', event => this.hover(event));
    for (const name of ['pointerdown', 'pointerleave', 'keydown'])
      this.strip.addEventListener(name, () => tooltip.hide());
    new ResizeObserver(() => {
      this.labelAxis();
      this.draw();
    }).observe(this.strip);
  }

  /** @param {number} value */
  valueText(value) {
    return this.slots.hasTime ? timeText(value) : amountText(this.profile, value);
  }

  get measure() {
    const {profile} = this;
    if (this.slots.held)
      return 'Bytes held';
    return this.slots.hasTime ? `${clockName(profile)} time` : profile.count_name;
  }

  /** @param {SlotRange} range */
  rangeText({first, last}) {
    const {slots} = this;
    return this.clock.rangeText(slots.startNs(first) / 1e6, slots.startNs(last + 1) / 1e6,
                                slots.slotNs / 1e6);
  }

  /** @param {Uint8Array} rows a flag for each */
  show(rows) {
    this.totals = this.slots.spread(rows);
    this.peak = Math.max(...this.totals);
    const per = this.slots.held ? '' : ` per ${durationText(this.slots.slotNs)}`;
    byId('scale', HTMLElement).textContent =
        `${this.measure}${per}, at most ${this.valueText(this.peak)}`;
  }

  /** @param {Uint8Array?} rows @param {string} name */
  mark(rows, name) {
    this.marked = rows && this.slots.spread(rows);
    byId('marked', HTMLElement).hidden = !rows;
    byId('marked-name', HTMLElement).textContent = name;
    this.draw();
  }

  /** @param {Theme} theme */
  setTheme(theme) {
    this.theme = theme;
    byId('marked-swatch', HTMLElement).style.background = THEMES[theme].markedBar;
    this.draw();
  }

  rangeChanged() {
    if (this.isRangePending)
      return;
    this.isRangePending = true;
    requestAnimationFrame(() => {
      this.isRangePending = false;
      this.onRange(this.picker.range, this.picker.range ? `range ${this.picker.presses}` : '');
    });
  }

  /** @param {SlotRange?} range */
  showRange(range) {
    if (!this.isRangePending)
      this.picker.adopt(range);
    const {slots} = this;
    const box = byId('selection', HTMLElement), output = byId('range', HTMLElement);
    box.hidden = !range;
    output.classList.toggle('chosen', Boolean(range));
    if (!range) {
      output.textContent = 'Drag to select a range';
      return;
    }
    const fromNs = slots.startNs(range.first), lengthNs = slots.startNs(range.last + 1) - fromNs;
    box.style.left = `${100 * fromNs / slots.spanNs}%`;
    box.style.width = `${100 * lengthNs / slots.spanNs}%`;
    output.textContent = `${this.rangeText(range)} (${durationText(lengthNs)})`;
  }

  labelAxis() {
    const width = this.strip.clientWidth, spanMs = this.slots.spanNs / 1e6;
    const ticks = this.clock.ticks(spanMs, Math.max(2, width / TICK_SPACING));
    const axis = byId('axis', HTMLElement);
    axis.replaceChildren(...ticks.map(({offsetMs, label}) => {
      const tick = element('span', '', label);
      tick.style.left = `${100 * offsetMs / spanMs}%`;
      return tick;
    }));
    const last = axis.lastElementChild;
    if (last instanceof HTMLElement && last.offsetLeft + last.offsetWidth > width)
      last.remove();
  }

  draw() {
    const {canvas} = this, theme = THEMES[this.theme];
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    this.drawBars(this.totals, this.marked ? theme.mutedBar : theme.bar);
    if (this.marked)
      this.drawBars(this.marked, theme.markedBar);
  }

  /**
   * Where slots share a pixel the tallest shows, so that no spike is lost.
   * @param {Float64Array} values
   * @param {string} colour
   */
  drawBars(values, colour) {
    const {slots} = this, {width, height} = this.canvas, scale = width / slots.spanNs;
    const context = /** @type {CanvasRenderingContext2D} */ (this.canvas.getContext('2d'));
    const gap = slots.slotNs * scale >= NARROWEST_SPACED_BAR * devicePixelRatio ? 1 : 0;
    context.fillStyle = colour;
    values.forEach((value, slot) => {
      if (!value)
        return;
      const fromNs = slots.startNs(slot), toNs = slots.startNs(slot + 1);
      // A short last slot is drawn at its rate, or it would look like a lull.
      const stretch = slots.held ? 1 : slots.slotNs / (toNs - fromNs);
      const part = Math.min(1, value / this.peak * stretch);
      const tall = Math.max(Math.ceil(devicePixelRatio), Math.round(part * height));
      const left = Math.min(width - 1, Math.round(fromNs * scale));
      context.fillRect(left, height - tall, Math.max(1, Math.round(toNs * scale) - left - gap),
                       tall);
    });
  }

  /** @param {PointerEvent} event */
  hover({clientX, clientY, pointerType}) {
    if (this.picker.drag || pointerType === 'touch')
      return;
    const slot = this.picker.slotAt(clientX), total = this.totals[slot],
          marked = this.marked?.[slot];
    const rows = [ [ this.measure, this.valueText(total), '' ] ];
    if (marked !== undefined)
      rows.push([ 'Highlighted', this.valueText(marked), percentText(share(marked, total)) ]);
    const heading = element('div', 'name', this.rangeText({first : slot, last : slot}));
    this.tooltip.show(clientX, clientY, [ heading, tableOf(rows) ]);
  }
}
