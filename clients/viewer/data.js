// The tables that a page holds, as columns of numbers. docs/layouts.md describes their encodings.
'use strict';

/**
 * @typedef {object} Profile
 * @property {string} title
 * @property {string} quality
 * @property {string} host
 * @property {string} time_name
 * @property {string} event_name
 * @property {string} count_name
 * @property {string} count_unit
 * @property {number} period_ns
 * @property {number} start_unix_ns
 * @property {number} duration_ns
 * @property {boolean} [compares_shares]
 * @property {(string|number)[]} mappings
 * @property {string[]} functions
 * @property {number[]} locations
 * @property {number[]} lines
 * @property {(string|number)[]} threads
 * @property {string[]} [thread_groups]
 * @property {number[]|string} stacks
 * @property {(string|number)[]|string} samples
 * @property {number} [stack_rows] with packed tables
 * @property {number} [sample_rows]
 * @property {string[]} [states]
 * @property {number} [slot_ns]
 * @property {string} [slots]
 * @property {number[]} [held] for memory: a row, a slot and a change in bytes, in turn
 * @property {number} [longer_than_ns] with waits, as is the rest
 * @property {boolean} [has_wakers]
 * @property {number} [lost_waits]
 * @property {number} [thinned_waits]
 * @property {number} [dropped_waits]
 * @property {number} [wait_lead_ns]
 * @property {number[]} [waits]
 * @property {number[]} [wait_notes]
 * @property {(string|number)[]} [wait_groups]
 * @property {number[]} [idle_samples]
 * @property {number[]} [system_functions]
 * @property {number[]} [meanwhile]
 */
/** @typedef {'counts'|'times'|'events'} Column */

const DIGIT_VALUES = new Uint8Array(256);
[...'ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/'].forEach(
    (digit, value) => DIGIT_VALUES[digit.charCodeAt(0)] = value);

/** A run of numbers, five bits to a character. */
class Digits {
  /** @param {string} text */
  constructor(text) {
    this.bytes = new TextEncoder().encode(text);
    this.at = 0;
  }

  next() {
    let digit = DIGIT_VALUES[this.bytes[this.at++]], number = digit & 31;
    for (let scale = 32; digit >= 32; scale *= 32) {
      digit = DIGIT_VALUES[this.bytes[this.at++]];
      number += (digit & 31) * scale;
    }
    return number;
  }
}

/** @param {Profile} profile */
function stacksOf({stacks, stack_rows = stacks.length / 2}) {
  const callers = new Int32Array(stack_rows), locations = new Int32Array(stack_rows);
  const packed = typeof stacks === 'string' && new Digits(stacks);
  for (let row = 0; row < stack_rows; row++) {
    callers[row] = packed ? row - packed.next() : Number(stacks[row * 2]);
    locations[row] = packed ? packed.next() : Number(stacks[row * 2 + 1]);
  }
  return {callers, locations};
}

/** The table of samples. */
class Rows {
  /** @param {Profile} profile */
  constructor({samples, sample_rows = samples.length / 6, states = []}) {
    this.length = sample_rows;
    this.threads = new Int32Array(sample_rows);
    this.stacks = new Int32Array(sample_rows);
    /** Indexes of `stateNames`. */
    this.states = new Int32Array(sample_rows);
    this.stateNames = states;
    this.counts = new Float64Array(sample_rows);
    this.times = new Float64Array(sample_rows);
    this.events = new Float64Array(sample_rows);
    if (typeof samples === 'string')
      this.unpack(new Digits(samples));
    else
      this.copy(samples);
  }

  /** @param {(string|number)[]} samples */
  copy(samples) {
    /** @type {Map<string, number>} */
    const known = new Map();
    for (let row = 0, at = 0; row < this.length; row++, at += 6) {
      const state = String(samples[at + 2]);
      this.threads[row] = Number(samples[at]);
      this.stacks[row] = Number(samples[at + 1]);
      known.set(state, this.states[row] = known.get(state) ?? known.size);
      this.counts[row] = Number(samples[at + 3]);
      this.times[row] = Number(samples[at + 4]);
      this.events[row] = Number(samples[at + 5]);
    }
    this.stateNames = [...known.keys() ];
  }

  /** @param {Digits} digits */
  unpack(digits) {
    const {threads, stacks, states, counts, times, events} = this;
    for (let row = 0, stack = 0, timeRate = 0, eventRate = 0; row < this.length; row++) {
      threads[row] = digits.next();
      const step = digits.next(), head = digits.next();
      stacks[row] = stack += step & 1 ? -(step + 1) / 2 : step / 2;
      states[row] = head >> 3;
      const count = counts[row] = head & 1 ? digits.next() : 1;
      times[row] = head & 2 ? digits.next() : count * timeRate;
      events[row] = head & 4 ? digits.next() : count * eventRate;
      if (count) {
        timeRate = Math.floor(times[row] / count);
        eventRate = Math.floor(events[row] / count);
      }
    }
  }
}
