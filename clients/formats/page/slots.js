// When each row of a profile's samples was seen. A cell is what one row has in one slot.
// page_slots.c writes the text that this decodes.
'use strict';

/** @typedef {{first: number, last: number}} SlotRange both ends belong to it */

/** @param {string} text @returns {() => number} each of its numbers in turn */
function numbersIn(text) {
  const digits = new Uint8Array(128);
  [...'ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/'].forEach(
      (digit, value) => digits[digit.charCodeAt(0)] = value);
  let at = 0;
  return () => {
    let number = 0;
    for (let scale = 1, digit = 32; digit >= 32; scale *= 32) {
      digit = digits[text.charCodeAt(at++) & 127];
      number += (digit & 31) * scale;
    }
    return number;
  };
}

class Slots {
  /** @param {Profile} profile @param {string} cells @param {number} slotNs */
  constructor(profile, cells, slotNs) {
    this.slotNs = slotNs;
    /** The first cell of each row, and the end of the last row. */
    this.starts = new Uint32Array(profile.samples.length / 6 + 1);
    // By cell. Each takes at least one character.
    this.slots = new Uint32Array(cells.length);
    this.counts = new Float64Array(cells.length);
    this.times = new Float64Array(cells.length);
    this.decode(profile.samples, numbersIn(cells));
    const used = this.slots.reduce((most, slot) => Math.max(most, slot + 1), 0);
    this.length = Math.max(used, Math.ceil(profile.duration_ns / slotNs));
    this.spanNs = profile.duration_ns > (this.length - 1) * slotNs ? profile.duration_ns
                                                                   : this.length * slotNs;
    this.hasTime = Boolean(profile.time_name) && this.times.some(time => time > 0);
  }

  /** @param {(string|number)[]} samples @param {() => number} next */
  decode(samples, next) {
    const {starts, slots, counts, times} = this;
    for (let row = 0, cell = 0, rate = 0; row < starts.length - 1; row++) {
      let countLeft = Number(samples[row * 6 + 3]), timeLeft = Number(samples[row * 6 + 4]);
      let slot = 0;
      for (let earlier = next(); earlier > 0; earlier--, cell++, slot++) {
        const head = next();
        slots[cell] = slot += Math.floor(head / 8);
        countLeft -= counts[cell] = head & 1 ? next() : 1;
        timeLeft -= times[cell] = head & 2 ? next() : counts[cell] * rate;
        if (head & 4)
          next(); // events, which the page does not show
        if (counts[cell])
          rate = Math.floor(times[cell] / counts[cell]);
      }
      slots[cell] = slot + next();
      counts[cell] = countLeft;
      times[cell] = timeLeft;
      starts[row + 1] = ++cell;
    }
  }

  /**
   * Where a slot begins, after the profile's start. The last one may end early.
   * @param {number} slot
   */
  startNs(slot) {
    return Math.min(slot * this.slotNs, this.spanNs);
  }

  /**
   * The sum over the cells that some rows have in a range.
   * @param {Float64Array} values `counts` or `times`
   * @param {SlotRange} range
   */
  sum(values, {first, last}, row = 0, endRow = this.starts.length - 1) {
    const {slots} = this;
    let sum = 0;
    for (let cell = this.starts[row], end = this.starts[endRow]; cell < end; cell++)
      if (slots[cell] >= first && slots[cell] <= last)
        sum += values[cell];
    return sum;
  }

  /**
   * The time of these samples in each slot, or their count if they stand for no time.
   * @param {Sample[]} samples
   */
  spread(samples) {
    const {starts, slots} = this, values = this.hasTime ? this.times : this.counts;
    const sums = new Float64Array(this.length);
    for (const {row} of samples)
      for (let cell = starts[row]; cell < starts[row + 1]; cell++)
        sums[slots[cell]] += values[cell];
    return sums;
  }
}
