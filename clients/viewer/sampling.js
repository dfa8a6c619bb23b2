// The samples of the chosen threads and time range: what they come to, and what that is in words.
'use strict';

/** @typedef {{now: number, old: number}} Pair a single profile has only `now` */
/**
 * @typedef {{weight: number, count: number, worth: number, timeNs: number, byThread:
 * Float64Array}} Sums
 */

// A change within this many standard deviations is sampling noise, as for `sonde diff`.
const NOISE_DEVIATIONS = 4;

/**
 * What widths and shares are of. Two profiles may have had different rates, but time is time.
 * @param {Side[]} sides
 * @returns {Column}
 */
function columnFor(sides) {
  /** @type {(name: 'event_name'|'time_name', column: Column) => boolean} */
  const allHave = (name, column) =>
      sides.every(({profile, rows}) =>
                      profile[name] && (!rows.length || rows[column].some(value => value > 0)));
  return allHave('event_name', 'events')                     ? 'events'
         : sides.length > 1 && allHave('time_name', 'times') ? 'times'
                                                             : 'counts';
}

class Sampling {
  /**
   * @param {Forest} forest
   * @param {Uint8Array[]} chosen for each side, a flag for each thread
   * @param {SlotRange?} range
   * @param {{rows?: Uint8Array, valuesOf?: (column: Column) => Float64Array}} only of a single
   *     profile: a flag for each row, or values in place of the range's
   */
  constructor(forest, chosen, range, only = {}) {
    this.profile = forest.sides[0].profile;
    this.isComparison = forest.sides.length > 1;
    this.column = columnFor(forest.sides);
    /** For each side, a flag for each row of the chosen threads, in the range or not. */
    this.rowFlags = forest.sides.map(({rows}, side) => flagsAt(chosen[side], rows.threads));
    if (only.rows)
      this.rowFlags[0] = both(this.rowFlags[0], only.rows);
    /** @type {Sums[]} */
    this.sums = [];
    const weights = forest.sides.map(({profile, rows, slots, threads}, side) => {
      /** @param {Column} column */
      const valuesOf = column =>
          only.valuesOf?.(column) ?? (range && slots ? slots.within(column, range) : rows[column]);
      const counts = valuesOf('counts'), times = valuesOf('times'), flags = this.rowFlags[side];
      const values = this.column === 'counts' ? counts : valuesOf(this.column);
      const byThread = new Float64Array(threads.length);
      let weight = 0, count = 0, timeNs = 0, squares = 0;
      for (let row = 0; row < rows.length; row++) {
        byThread[rows.threads[row]] += values[row] * (only.rows?.[row] ?? 1);
        weight += flags[row] * values[row];
        count += flags[row] * counts[row];
        timeNs += flags[row] * times[row];
        squares += flags[row] * values[row] * values[row] / (counts[row] || 1);
      }
      // Samples of unequal weights are worth fewer of equal ones: Kish's effective number.
      const worth = profile.count_unit === 'nanoseconds' ? share(count, profile.period_ns)
                    : profile.count_name === 'samples' && profile.count_unit === 'count'
                        ? share(weight * weight, squares)
                        : 0;
      this.sums.push({weight, count, worth, timeNs, byThread});
      return masked(values, flags);
    });
    this.weights = new Weights(forest, weights);
    /** @type {Pair} */
    this.total = {now : this.sums[0].weight, old : this.sums[1]?.weight ?? 0};
    this.threadCounts = this.sums.map(
        ({byThread}, side) => byThread.filter((weight, at) => weight && chosen[side][at]).length);
  }

  /** @param {Pair} pair @returns {Pair} */
  shares({now, old}) {
    return {now : share(now, this.total.now), old : share(old, this.total.old)};
  }

  /** @param {number} weight */
  amountText(weight) {
    if (this.column === 'events')
      return `${countText(weight)} ${this.profile.event_name}`;
    return this.column === 'times' ? timeText(weight) : amountText(this.profile, weight);
  }

  /**
   * The time that a weight of a single profile stands for, or else its amount.
   * @param {number} weight
   */
  briefText(weight) {
    const {timeNs} = this.sums[0];
    return this.column === 'counts' && this.profile.time_name && timeNs
               ? timeText(timeNs * share(weight, this.total.now))
               : this.amountText(weight);
  }

  /** @param {Pair} pair @param {boolean} ofShares */
  isNoise(pair, ofShares) {
    const shares = this.shares(pair), {now, old} = ofShares ? shares : pair;
    const variance = [ shares.now, shares.old ].reduce((sum, part, side) => {
      const {weight, worth} = this.sums[side], step = share(ofShares ? 1 : weight, worth);
      return sum + step ** 2 * (worth * part * (1 - part) + part * this.threadCounts[side]);
    }, 0);
    return Math.abs(now - old) <= NOISE_DEVIATIONS * Math.sqrt(variance);
  }

  /** @param {Pair} pair @param {boolean} ofShares */
  changeOf(pair, ofShares) {
    const {now, old} = ofShares ? this.shares(pair) : pair;
    return now - old;
  }

  /** @param {Pair} pair @param {boolean} ofShares */
  changeText(pair, ofShares) {
    const change = this.changeOf(pair, ofShares), size = Math.abs(change);
    return (change < 0 ? '−' : '+') +
           (ofShares ? `${(100 * size).toFixed(2)} points` : this.amountText(size));
  }

  /** @param {Pair} pair @param {boolean} ofShares */
  verdictText(pair, ofShares) {
    const {now, old} = ofShares ? this.shares(pair) : pair;
    if (now === old || this.isNoise(pair, ofShares))
      return now === old ? 'same' : 'within noise';
    if (!now || !old)
      return now ? 'new' : 'gone';
    return now >= 1.95 * old
               ? `${(now / old).toFixed(1)}× as much`
               : `${percentText(Math.abs(now / old - 1))} ${now > old ? 'more' : 'less'}`;
  }

  /**
   * Rows of a label, a leading figure and a lesser one.
   * @param {string} label for a single profile
   * @param {Pair} pair
   * @param {boolean} ofShares
   */
  figures(label, pair, ofShares) {
    const shares = this.shares(pair);
    if (!this.isComparison)
      return [ [ label, percentText(shares.now), this.amountText(pair.now) ] ];
    const rows =
        /** @type {const} */ ([ [ 'Old', 'old' ], [ 'New', 'now' ] ]).map(([ name, side ]) => {
          const cells = [ this.amountText(pair[side]), percentText(shares[side]) ];
          return [ name, ...(ofShares ? cells.reverse() : cells) ];
        });
    return [
      ...rows, [ 'Change', this.changeText(pair, ofShares), this.verdictText(pair, ofShares) ]
    ];
  }

  totalText() {
    const {profile, total} = this, {count, timeNs} = this.sums[0];
    if (this.isComparison) {
      const measure = this.column === 'times' ? ` of ${clockName(profile)} time` : '';
      return `${this.amountText(total.old)} → ${this.amountText(total.now)}${measure}: ${
          this.verdictText(total, false)}`;
    }
    const amount = amountText(profile, count);
    if (profile.count_name !== 'samples')
      return `${amount} of ${profile.count_name}`;
    if (this.column === 'events')
      return `${amount}, ${this.amountText(total.now)}`;
    return profile.time_name && timeNs
               ? `${amount}, ${timeText(timeNs)} of ${clockName(profile)} time`
               : amount;
  }
}
