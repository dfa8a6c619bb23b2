// Moments of a profile in words: local clock times if its start is known, or else the time since.
'use strict';

const SECOND_MS = 1000, MINUTE_MS = 60 * SECOND_MS, HOUR_MS = 60 * MINUTE_MS, DAY_MS = 24 * HOUR_MS;
const TICK_STEPS_MS = [
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500],
  ...[1, 2, 5, 10, 15, 30].map(seconds => seconds * SECOND_MS),
  ...[1, 2, 5, 10, 15, 30].map(minutes => minutes * MINUTE_MS),
  ...[1, 2, 3, 6, 12].map(hours => hours * HOUR_MS),
];

/** @param {number} value */
function twoDigits(value) {
  return String(value).padStart(2, '0');
}

class Clock {
  /** @param {number} startUnixNs or 0 */
  constructor(startUnixNs) {
    this.startMs = Math.round(startUnixNs / 1e6);
  }

  /**
   * @param {number} offsetMs from the start
   * @param {number} stepMs the smallest difference that must show
   */
  text(offsetMs, stepMs) {
    const date = new Date(this.startMs + Math.round(offsetMs));
    const decimals = stepMs >= SECOND_MS ? 0 : stepMs >= 100 ? 1 : 3;
    const fraction =
        decimals ? `.${String(date.getUTCMilliseconds()).padStart(3, '0').slice(0, decimals)}` : '';
    const seconds = `:${twoDigits(date.getUTCSeconds())}${fraction}`;
    if (this.startMs) {
      const time = `${twoDigits(date.getHours())}:${twoDigits(date.getMinutes())}`;
      return stepMs < MINUTE_MS ? time + seconds : time;
    }
    const hours = Math.floor(offsetMs / HOUR_MS), minutes = date.getUTCMinutes();
    return (hours ? `${hours}:${twoDigits(minutes)}` : minutes) + seconds;
  }

  /** @param {number} offsetMs */
  dayText(offsetMs) {
    return new Date(this.startMs + offsetMs)
        .toLocaleDateString(undefined, {month : 'short', day : 'numeric'});
  }

  /** @param {number} fromMs @param {number} toMs @param {number} stepMs */
  rangeText(fromMs, toMs, stepMs) {
    // Slots begin with the profile, not on the minute.
    const step = Math.min(stepMs, SECOND_MS);
    const days = [ 0, fromMs, toMs ].map(offset => this.startMs ? this.dayText(offset) : '');
    return [ fromMs, toMs ]
        .map((offset, i) =>
                 (days[i + 1] === days[i] ? '' : `${days[i + 1]} `) + this.text(offset, step))
        .join(' – ');
  }

  /**
   * Round moments for an axis. Midnight is labelled with its day.
   * @param {number} spanMs
   * @param {number} most
   */
  ticks(spanMs, most) {
    const least = spanMs / most;
    const step = TICK_STEPS_MS.find(each => each >= least) ?? Math.ceil(least / DAY_MS) * DAY_MS;
    const zoneMs = new Date(this.startMs).getTimezoneOffset() * MINUTE_MS;
    const localMs = this.startMs && this.startMs - zoneMs;
    const ticks = [];
    for (let offsetMs = (step - localMs % step) % step; offsetMs <= spanMs; offsetMs += step) {
      const isMidnight = this.startMs && this.text(offsetMs, 1) === '00:00:00.000';
      // Daylight saving moves steps of whole days an hour off midnight, either way.
      const isDay = isMidnight || (this.startMs && step >= DAY_MS);
      ticks.push(
          {offsetMs, label : isDay ? this.dayText(offsetMs + HOUR_MS) : this.text(offsetMs, step)});
    }
    return ticks;
  }
}
