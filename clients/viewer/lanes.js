// A lane for each thread, on a canvas that has only those in view: its samples by slot, and over
// them its long waits at their exact times. A selected range fills the width.
'use strict';

const LANE_HEIGHT = 18, LANE_MARGIN = 2, LANE_AXIS_HEIGHT = 18;
const NARROWEST_PROBLEM = 2, CLICK_DISTANCE = 3;

/** From the bottom of a lane up. The last are only for long waits. */
const LANE_PAINTS = {
  running : {light : '#4caf73', dark : '#3f9e66', legend : 'running'},
  runnable : {light : '#f2b632', dark : '#d9a22b', legend : 'runnable'},
  disk : {light : '#9a62d6', dark : '#a877e0', legend : 'disk wait'},
  stopped : {light : '#4b5565', dark : '#aab3c2', legend : 'stopped'},
  sleeping : {light : '#b5cdee', dark : '#3a5478', legend : 'short waits'},
  idle : {light : '#e6e9ee', dark : '#2a303b', legend : 'idle'},
  blocked : {light : '#dd4a3d', dark : '#f06a5c', legend : 'blocked'},
};
/** @typedef {keyof LANE_PAINTS} LanePaint */
const LANE_PAINT_NAMES = /** @type {LanePaint[]} */ (Object.keys(LANE_PAINTS));

/** @param {string} state @param {LanePaint} ifAsleep @returns {LanePaint} */
function lanePaintOf(state, ifAsleep) {
  /** @type {Record<string, LanePaint>} */
  const paints = {
    running : 'running',
    'in kernel' : 'running',
    runnable : 'runnable',
    'disk wait' : 'disk',
    stopped : 'stopped'
  };
  return paints[state] ?? ifAsleep;
}

class Lanes {
  /**
   * @param {Waits} waits
   * @param {Tooltip} tooltip
   * @param {(change: Partial<State>) => void} update
   */
  constructor(waits, tooltip, update) {
    this.waits = waits;
    this.tooltip = tooltip;
    this.update = update;
    this.scroller = byId('lane-scroller', HTMLElement);
    this.canvas = byId('lane-canvas', HTMLCanvasElement);
    this.context = /** @type {CanvasRenderingContext2D} */ (this.canvas.getContext('2d'));
    /** @type {Lane[]} */
    this.shown = [];
    /** @type {Wait?} */
    this.selected = null;
    this.hidesIdle = false;
    this.fromNs = 0;
    this.toNs = waits.slots.spanNs;
    /** @type {Theme} */
    this.theme = 'light';
    /** @type {{from: number, to: number}?} in pixels */
    this.drag = null;
    /** @type {Map<Lane, Float32Array>} of those drawn last */
    this.shares = new Map();
    this.isDrawPending = false;
    this.width = this.gutter = 0;

    const {canvas, scroller} = this;
    canvas.addEventListener('pointerdown', event => this.press(event));
    canvas.addEventListener('pointermove', event => this.move(event));
    canvas.addEventListener('pointerup', event => this.release(event));
    canvas.addEventListener('pointercancel', () => this.drag = null);
    canvas.addEventListener('pointerleave', () => tooltip.hide());
    scroller.addEventListener('scroll', () => {
      tooltip.hide();
      this.redraw();
    });
    new ResizeObserver(() => this.draw()).observe(scroller);
  }

  /** @param {Theme} theme */
  setTheme(theme) {
    this.theme = theme;
    byId('lane-legend', HTMLElement).replaceChildren(...Object.values(LANE_PAINTS).map(paint => {
      const swatch = element('span', 'swatch');
      swatch.style.background = paint[theme];
      return element('li', '', swatch, paint.legend);
    }));
    this.redraw();
  }

  /** @param {Explorer} explorer */
  show({state, range, choices, wait}) {
    const {slots, lanes} = this.waits, isNew = wait !== this.selected;
    const chosen = choices.flags(state.threads)[0];
    this.hidesIdle = state.hidesIdle;
    this.selected = wait;
    this.shown = this.waits.lanesOf(state.threads ? chosen : chosen.fill(1), state.hidesIdle);
    this.fromNs = range ? slots.startNs(range.first) : 0;
    this.toNs = range ? slots.startNs(range.last + 1) : slots.spanNs;
    const part = this.shown.length < lanes.length ? `${countText(this.shown.length)} of ` : '';
    byId('lane-count', HTMLElement).textContent =
        `${part}${countText(lanes.length)} thread${lanes.length === 1 ? '' : 's'}`;
    byId('lane-extent', HTMLElement).style.height =
        `${LANE_AXIS_HEIGHT + this.shown.length * LANE_HEIGHT}px`;
    // The waiter comes last, in case there is no room for both.
    if (wait && isNew)
      [this.waits.all[wait.origin].wakerThread, wait.thread].forEach(
          thread => this.scrollTo(this.waits.laneOf[thread]));
    this.redraw();
  }

  /** @param {Lane} lane */
  scrollTo(lane) {
    const {scroller} = this, top = this.shown.indexOf(lane) * LANE_HEIGHT;
    const room = scroller.clientHeight - LANE_AXIS_HEIGHT - LANE_HEIGHT;
    if (top >= 0)
      scroller.scrollTop = Math.min(top, Math.max(scroller.scrollTop, top - room));
  }

  /** @param {number} timeNs */
  xOf(timeNs) {
    const part = (timeNs - this.fromNs) / (this.toNs - this.fromNs);
    return this.gutter + Math.max(0, Math.min(1, part)) * (this.width - this.gutter);
  }

  /** @param {number} x */
  timeAt(x) {
    return this.fromNs + (x - this.gutter) / (this.width - this.gutter) * (this.toNs - this.fromNs);
  }

  /** @param {number} place in `shown` */
  topOf(place) {
    return LANE_AXIS_HEIGHT + place * LANE_HEIGHT - Math.round(this.scroller.scrollTop);
  }

  /** @param {Wait} wait */
  isHidden({group}) {
    return this.hidesIdle && group.rank === IDLE_RANK;
  }

  /**
   * Those that have a part between the two times.
   * @param {Lane} lane
   * @param {number} fromNs
   * @param {number} toNs
   */
  waitsIn({waits}, fromNs, toNs) {
    return waits.filter(wait => wait.startNs < toNs && !this.isHidden(wait) &&
                                wait.startNs + wait.durationNs + wait.runnableNs > fromNs);
  }

  redraw() {
    if (this.isDrawPending)
      return;
    this.isDrawPending = true;
    requestAnimationFrame(() => this.draw());
  }

  draw() {
    const {canvas, context, scroller, shown} = this, height = scroller.clientHeight;
    this.isDrawPending = false;
    this.width = scroller.clientWidth;
    this.gutter = Math.round(Math.min(170, this.width / 4));
    canvas.style.height = `${height}px`;
    canvas.width = Math.round(this.width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    context.textBaseline = 'middle';
    const first = Math.floor(scroller.scrollTop / LANE_HEIGHT);
    const inView = shown.slice(first, first + Math.ceil(height / LANE_HEIGHT) + 1);
    this.shares = new Map(inView.map(lane => [lane, this.shares.get(lane) ?? this.sharesOf(lane)]));
    inView.forEach((lane, i) => {
      const top = this.topOf(first + i);
      this.drawSamples(lane, top + LANE_MARGIN);
      this.drawWaits(lane, top + LANE_MARGIN);
      context.fillStyle = THEMES[this.theme][lane.problemNs ? 'outline' : 'mutedLabel'];
      context.fillText(labelText(lane.label, Math.floor(this.gutter / 6.8)), 0,
                       top + LANE_HEIGHT / 2);
    });
    this.drawSelection();
    this.drawAxis();
    if (!this.drag)
      return;
    context.fillStyle = `${THEMES[this.theme].markedBar}33`;
    context.fillRect(this.drag.from, 0, this.drag.to - this.drag.from, height);
  }

  /**
   * For each slot, the share of it that each paint has.
   * @param {Lane} lane
   */
  sharesOf(lane) {
    const {slots, isNotIdle, side : {rows}} = this.waits, kinds = LANE_PAINT_NAMES.length;
    const shares = new Float32Array(slots.length * kinds);
    for (const row of lane.rows) {
      const paint = LANE_PAINT_NAMES.indexOf(
          lanePaintOf(rows.stateNames[rows.states[row]], isNotIdle[row] ? 'sleeping' : 'idle'));
      for (let cell = slots.starts[row]; cell < slots.starts[row + 1]; cell++)
        shares[slots.slots[cell] * kinds + paint] += slots.times[cell] / slots.slotNs;
    }
    return shares;
  }

  /** @param {Lane} lane @param {number} top */
  drawSamples(lane, top) {
    const {context, waits : {slots}} = this, shares = this.shares.get(lane) ?? [];
    const first = Math.round(this.fromNs / slots.slotNs), end = Math.ceil(this.toNs / slots.slotNs);
    const height = LANE_HEIGHT - 2 * LANE_MARGIN, kinds = LANE_PAINT_NAMES.length;
    /** How far up a slot is filled by this paint and those below it. */
    const levelOf = (/** @type {number} */ slot, /** @type {number} */ paint) => {
      let below = 0, all = 0;
      for (let i = 0; i < kinds; i++) {
        all += shares[slot * kinds + i];
        below += i <= paint ? shares[slot * kinds + i] : 0;
      }
      return below ? Math.max(1, Math.round(height * below / all)) : 0;
    };
    // Each paint covers the foot of the one before, and equal slots are one rectangle.
    for (let paint = LANE_PAINT_NAMES.indexOf(this.hidesIdle ? 'sleeping' : 'idle'); paint >= 0;
         paint--) {
      context.fillStyle = LANE_PAINTS[LANE_PAINT_NAMES[paint]][this.theme];
      for (let slot = first, from = first, level = 0; slot <= end; slot++) {
        const next = slot < end && shares[slot * kinds + paint] ? levelOf(slot, paint) : 0;
        if (next === level)
          continue;
        if (level)
          this.fillSpan(slots.startNs(from), slots.startNs(slot), top + height - level, level, 1);
        [from, level] = [ slot, next ];
      }
    }
  }

  /**
   * @param {number} fromNs @param {number} toNs @param {number} top @param {number}
   *     height @param {number} least in width
   */
  fillSpan(fromNs, toNs, top, height, least) {
    const left = Math.min(Math.round(this.xOf(fromNs)), this.width - least);
    if (toNs > this.fromNs && fromNs < this.toNs)
      this.context.fillRect(left, top, Math.max(least, Math.round(this.xOf(toNs)) - left), height);
  }

  /** @param {Lane} lane @param {number} top */
  drawWaits(lane, top) {
    const {context, theme} = this, height = LANE_HEIGHT - 2 * LANE_MARGIN;
    const pixelNs = (this.toNs - this.fromNs) / (this.width - this.gutter);
    const waits = this.waitsIn(lane, this.fromNs, this.toNs);
    context.fillStyle = LANE_PAINTS.idle[theme];
    // An idle wait that is narrower than its slot would hide what else the thread did.
    for (const {wasIdle, startNs, durationNs} of waits)
      if (wasIdle && !this.hidesIdle && durationNs > 2 * NARROWEST_PROBLEM * pixelNs)
        this.fillSpan(startNs + pixelNs, startNs + durationNs - pixelNs, top, height, 0);
    let drawnNs = -Infinity;
    for (const {wasIdle, group, state, startNs, durationNs, runnableNs} of waits) {
      const endNs = startNs + durationNs;
      if (group.rank === IDLE_RANK || endNs + runnableNs < drawnNs)
        continue;
      drawnNs = Math.max(endNs + runnableNs, startNs + pixelNs);
      context.fillStyle = LANE_PAINTS[lanePaintOf(state, 'blocked')][theme];
      if (!wasIdle)
        this.fillSpan(startNs, endNs, top, height, NARROWEST_PROBLEM);
      context.fillStyle = LANE_PAINTS.runnable[theme];
      this.fillSpan(endNs, endNs + runnableNs, top, height, wasIdle ? NARROWEST_PROBLEM : 0);
    }
  }

  /** A box around the wait, a dashed one around that time of its waker, and a line between. */
  drawSelection() {
    const {context, selected, shown, waits} = this;
    if (!selected ||
        !this.waitsIn(waits.laneOf[selected.thread], this.fromNs, this.toNs).includes(selected))
      return;
    const {startNs, durationNs, runnableNs, thread, origin} = selected;
    const left = this.xOf(startNs), woken = this.xOf(startNs + durationNs);
    const [own, wakers] =
        [ thread, waits.all[origin].wakerThread ].map(at => shown.indexOf(waits.laneOf[at]));
    context.strokeStyle = THEMES[this.theme].outline;
    context.lineWidth = 1.5;
    if (own >= 0)
      context.strokeRect(left - 1, this.topOf(own) + 1,
                         this.xOf(startNs + durationNs + runnableNs) - left + 2, LANE_HEIGHT - 2);
    if (own < 0 || wakers < 0)
      return;
    context.fillStyle = context.strokeStyle;
    context.fillRect(woken, this.topOf(own + 0.5), 1, (wakers - own) * LANE_HEIGHT);
    context.setLineDash([ 3, 2 ]);
    context.strokeRect(left - 1, this.topOf(wakers) + 1, woken - left + 2, LANE_HEIGHT - 2);
  }

  drawAxis() {
    const {context, fromNs, toNs, width} = this;
    const clock = new Clock(this.waits.side.profile.start_unix_ns + fromNs);
    context.clearRect(0, 0, width, LANE_AXIS_HEIGHT);
    context.fillStyle = THEMES[this.theme].mutedLabel;
    for (const {offsetMs, label} of clock.ticks(
             (toNs - fromNs) / 1e6, Math.max(2, (width - this.gutter) / TICK_SPACING))) {
      const x = Math.round(this.xOf(fromNs + offsetMs * 1e6));
      context.fillRect(x, LANE_AXIS_HEIGHT - 7, 1, 6);
      if (x + context.measureText(label).width + 4 <= width)
        context.fillText(label, x + 4, LANE_AXIS_HEIGHT / 2);
    }
  }

  /**
   * A narrow one that is a problem counts from a little way off.
   * @param {PointerEvent} event
   */
  waitAt({offsetX, offsetY}) {
    const lane = this.shown[Math.floor((offsetY - this.topOf(0)) / LANE_HEIGHT)];
    if (!lane || offsetY < LANE_AXIS_HEIGHT || offsetX < this.gutter)
      return null;
    const [under, near] = [ 0, CLICK_DISTANCE ].map(
        slack => this.waitsIn(lane, this.timeAt(offsetX - slack), this.timeAt(offsetX + slack))
                     .sort((a, b) => a.group.rank - b.group.rank || b.lengthNs - a.lengthNs)[0]);
    return (under && under.group.rank !== IDLE_RANK ? under : near) ?? null;
  }

  /** @param {PointerEvent} event */
  press({button, isPrimary, pointerId, offsetX}) {
    if (button !== 0 || !isPrimary)
      return;
    this.drag = {from : offsetX, to : offsetX};
    this.canvas.setPointerCapture(pointerId);
  }

  /** @param {PointerEvent} event */
  move(event) {
    const wait = this.drag || event.pointerType === 'touch' ? null : this.waitAt(event);
    if (this.drag) {
      this.drag.to = event.offsetX;
      this.redraw();
    }
    this.canvas.style.cursor = wait ? 'pointer' : '';
    if (wait)
      this.tooltip.show(event.clientX, event.clientY, waitTooltip(this.waits, wait));
    else
      this.tooltip.hide();
  }

  /** @param {PointerEvent} event */
  release(event) {
    const {drag, waits : {slots}} = this;
    this.drag = null;
    if (!drag)
      return;
    if (Math.abs(event.offsetX - drag.from) < DRAG_DISTANCE) {
      this.update({wait : this.waitAt(event)?.index ?? NONE});
      return;
    }
    const slotAt = (/** @type {number} */ x) =>
        Math.floor(Math.max(this.fromNs, Math.min(this.toNs - 1, this.timeAt(x))) / slots.slotNs);
    this.update({range : [ drag.from, event.offsetX ].map(slotAt).sort((a, b) => a - b)});
  }

  /**
   * What a key does while the lanes have the focus, if anything: Left and Right go along a lane,
   * and Up and Down to the nearest wait of another.
   * @param {KeyboardEvent} event
   */
  actionFor({key}) {
    const step = key === 'ArrowLeft' || key === 'ArrowUp' ? -1 : 1, {selected, shown} = this;
    if (!key.startsWith('Arrow'))
      return undefined;
    return () => {
      const place = selected ? shown.indexOf(this.waits.laneOf[selected.thread]) : -1;
      const waitsAt = (/** @type {number} */ at) => this.waitsIn(shown[at], this.fromNs, this.toNs);
      const distance = (/** @type {Wait} */ wait) =>
          Math.abs(wait.startNs - (selected?.startNs ?? 0));
      let next;
      if (selected && place >= 0 && (key === 'ArrowLeft' || key === 'ArrowRight'))
        next = waitsAt(place)[waitsAt(place).indexOf(selected) + step];
      else
        for (let at = place < 0 ? 0 : place + step; !next && shown[at]; at += place < 0 ? 1 : step)
          next = waitsAt(at).sort((a, b) => distance(a) - distance(b))[0];
      if (next)
        this.update({wait : next.index});
    };
  }
}
