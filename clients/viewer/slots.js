// When each row of a profile's samples was seen. A cell is what one row has in one slot.
'use strict';

/** @typedef {{first: number, last: number}} SlotRange both ends belong to it */

class Slots {
  /** @param {Profile} profile @param {Rows} rows @param {number} slotNs */
  constructor({slots : text = '', duration_ns, time_name, held}, rows, slotNs) {
    this.slotNs = slotNs;
    this.held = held;
    /** The first cell of each row, and the end of the last row. */
    this.starts = new Uint32Array(rows.length + 1);
    // By cell. Each takes at least one character, and so does each row's number of cells.
    const most = Math.max(0, text.length - rows.length);
    this.slots = new Uint32Array(most);
    this.counts = new Float64Array(most);
    this.times = new Float64Array(most);
    this.events = new Float64Array(most);
    this.length = Math.max(this.decode(rows, new Digits(text)), Math.ceil(duration_ns / slotNs));
    this.spanNs = duration_ns > (this.length - 1) * slotNs ? duration_ns : this.length * slotNs;
    this.hasTime = Boolean(time_name) && rows.times.some(time => time > 0);
  }

  /** @param {Rows} rows @param {Digits} digits @returns {number} how many slots are used */
  decode(rows, digits) {
    const {starts, slots, counts, times, events} = this;
    let used = 0;
    for (let row = 0, cell = 0, timeRate = 0, eventRate = 0; row < rows.length; row++) {
      let countLeft = rows.counts[row], timeLeft = rows.times[row], eventsLeft = rows.events[row];
      let slot = 0;
      for (let earlier = digits.next(); earlier > 0; earlier--, cell++, slot++) {
        const head = digits.next(), count = counts[cell] = head & 1 ? digits.next() : 1;
        slots[cell] = slot += Math.floor(head / 8);
        countLeft -= count;
        timeLeft -= times[cell] = head & 2 ? digits.next() : count * timeRate;
        eventsLeft -= events[cell] = head & 4 ? digits.next() : count * eventRate;
        if (count) {
          timeRate = Math.floor(times[cell] / count);
          eventRate = Math.floor(events[cell] / count);
        }
      }
      slots[cell] = slot += digits.next();
      counts[cell] = countLeft;
      times[cell] = timeLeft;
      events[cell] = eventsLeft;
      starts[row + 1] = ++cell;
      used = Math.max(used, slot + 1);
    }
    return used;
  }

  /**
   * Where a slot begins, after the profile's start. The last one may end early.
   * @param {number} slot
   */
  startNs(slot) {
    return Math.min(slot * this.slotNs, this.spanNs);
  }

  /**
   * What each row has in a range.
   * @param {Column} column
   * @param {SlotRange} range
   */
  within(column, {first, last}) {
    const {starts, slots} = this, values = this[column], sums = new Float64Array(starts.length - 1);
    for (let row = 0; row < sums.length; row++)
      for (let cell = starts[row]; cell < starts[row + 1]; cell++)
        if (slots[cell] >= first && slots[cell] <= last)
          sums[row] += values[cell];
    return sums;
  }

  /**
   * The time of the flagged rows in each slot, or their count if they stand for no time. For memory
   * it is the bytes that they held.
   * @param {Uint8Array} flags
   */
  spread(flags) {
    if (this.held)
      return this.levels(this.held, flags);
    const {starts, slots} = this, values = this.hasTime ? this.times : this.counts;
    const sums = new Float64Array(this.length);
    for (let row = 0; row < starts.length - 1; row++)
      if (flags[row])
        for (let cell = starts[row]; cell < starts[row + 1]; cell++)
          sums[slots[cell]] += values[cell];
    return sums;
  }

  /**
   * Stacks that hold nothing in the end have no row, and count only when all rows do.
   * @param {number[]} held
   * @param {Uint8Array} flags
   */
  levels(held, flags) {
    const sums = new Float64Array(this.length), isAll = flags.every(Boolean);
    for (let at = 0; at < held.length; at += 3)
      if (held[at] < 0 ? isAll : flags[held[at]])
        sums[Math.min(held[at + 1], sums.length - 1)] += held[at + 2];
    for (let slot = 1; slot < sums.length; slot++)
      sums[slot] += sums[slot - 1];
    return sums;
  }
}
