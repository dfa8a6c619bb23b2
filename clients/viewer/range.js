// The range of slots that a user picks with a pointer, a finger or the keys.
'use strict';

// In pixels: a press that moves less is a click, and one this near an end of the range moves it.
const DRAG_DISTANCE = 4, GRIP_DISTANCE = 6;

class RangePicker {
  /** @param {HTMLElement} strip @param {Slots} slots @param {() => void} onChange */
  constructor(strip, slots, onChange) {
    this.strip = strip;
    this.slots = slots;
    this.onChange = onChange;
    /** @type {{anchor: number, head: number}?} the end that stays, and the one that moves */
    this.ends = null;
    /** @type {{pointerId: number, x: number, anchor: number, hasMoved: boolean}?} */
    this.drag = null;
    /** Tells one drag from the next. */
    this.presses = 0;
    strip.addEventListener('pointerdown', event => this.press(event));
    strip.addEventListener('pointermove', event => this.move(event));
    strip.addEventListener('pointerup', event => this.release(event));
    strip.addEventListener('pointercancel', () => this.drag = null);
  }

  /** @returns {SlotRange?} */
  get range() {
    const {ends} = this;
    return ends &&
           {first : Math.min(ends.anchor, ends.head), last : Math.max(ends.anchor, ends.head)};
  }

  /**
   * For a range that was set in some other way.
   * @param {SlotRange?} range
   */
  adopt(range) {
    if (range?.first !== this.range?.first || range?.last !== this.range?.last)
      this.ends = range && {anchor : range.first, head : range.last};
  }

  /** @param {number} slot */
  clamp(slot) {
    return Math.max(0, Math.min(this.slots.length - 1, slot));
  }

  /** @param {number} anchor @param {number} head */
  set(anchor, head) {
    if (this.ends?.anchor === anchor && this.ends.head === head)
      return;
    this.ends = {anchor, head};
    this.onChange();
  }

  clear() {
    this.drag = null;
    if (!this.ends)
      return;
    this.ends = null;
    this.onChange();
  }

  /** @param {number} clientX */
  slotAt(clientX) {
    const {left, width} = this.strip.getBoundingClientRect(), {spanNs, slotNs} = this.slots;
    return this.clamp(Math.floor((clientX - left) / width * spanNs / slotNs));
  }

  /**
   * If an end of the range can be gripped here, the other end.
   * @param {number} clientX
   */
  endOpposite(clientX) {
    const {range, slots} = this, {left, width} = this.strip.getBoundingClientRect();
    if (!range)
      return null;
    const [toFirst, toLast] = [ range.first, range.last + 1 ].map(
        slot => Math.abs(left + slots.startNs(slot) / slots.spanNs * width - clientX));
    if (Math.min(toFirst, toLast) > GRIP_DISTANCE)
      return null;
    return toFirst < toLast ? range.last : range.first;
  }

  /** @param {PointerEvent} event */
  press({button, isPrimary, pointerId, clientX}) {
    if (button !== 0 || !isPrimary)
      return;
    const anchor = this.endOpposite(clientX) ?? this.slotAt(clientX);
    this.drag = {pointerId, x : clientX, anchor, hasMoved : false};
    this.presses++;
    this.strip.setPointerCapture(pointerId);
  }

  /** @param {PointerEvent} event */
  move({pointerId, clientX}) {
    const {drag} = this;
    if (!drag)
      this.strip.style.cursor = this.endOpposite(clientX) === null ? '' : 'ew-resize';
    if (drag?.pointerId !== pointerId)
      return;
    drag.hasMoved = drag.hasMoved || Math.abs(clientX - drag.x) >= DRAG_DISTANCE;
    if (drag.hasMoved)
      this.set(drag.anchor, this.slotAt(clientX));
  }

  /** @param {PointerEvent} event */
  release({pointerId}) {
    if (this.drag?.pointerId !== pointerId)
      return;
    if (!this.drag.hasMoved)
      this.clear();
    this.drag = null;
  }

  /** @param {number} distance in slots @param {boolean} resizes */
  step(distance, resizes) {
    const {ends, range} = this, lastSlot = this.slots.length - 1;
    if (!ends || !range) {
      const anchor = distance > 0 ? 0 : lastSlot;
      this.set(anchor, this.clamp(anchor + distance - Math.sign(distance)));
    } else if (resizes) {
      this.set(ends.anchor, this.clamp(ends.head + distance));
    } else {
      const shift = Math.max(-range.first, Math.min(lastSlot - range.last, distance));
      this.set(ends.anchor + shift, ends.head + shift);
    }
  }

  /**
   * What a key does while the strip has the focus, if anything.
   * @param {KeyboardEvent} event
   */
  actionFor({key, shiftKey}) {
    if (key === 'Escape' && this.ends)
      return () => this.clear();
    const {length} = this.slots, tenth = Math.ceil(length / 10);
    /** @type {Record<string, number>} */
    const distances = {
      ArrowLeft : -1,
      ArrowRight : 1,
      PageUp : -tenth,
      PageDown : tenth,
      Home : this.ends ? -length : 1,
      End : this.ends ? length : -1,
    };
    return key in distances ? () => this.step(distances[key], shiftKey) : undefined;
  }
}
