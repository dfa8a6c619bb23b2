// A page's long waits, and a lane of them for each thread. Nothing here touches the document.
'use strict';

/**
 * Its times count from the profile's start.
 * @typedef {object} Wait
 * @property {number} index
 * @property {number} startNs
 * @property {number} durationNs
 * @property {number} runnableNs
 * @property {string} state
 * @property {number} cause
 * @property {number} flags
 * @property {number} thread
 * @property {number} stack
 * @property {number} wakerThread
 * @property {number} wakerStack
 * @property {WaitGroup} group
 * @property {number} origin the wait whose waker is to blame
 * @property {boolean} wasIdle until it was woken
 * @property {number} lengthNs the part that its group is about
 */
/**
 * @typedef {{phrase: string, rank: number, longest: number, count: number, threads: number,
 * totalNs: number}} WaitGroup
 */
/**
 * @typedef {object} Lane
 * @property {string} label
 * @property {number[]} threads more than one if it was renamed
 * @property {number[]} rows of the samples
 * @property {Wait[]} waits by their starts
 * @property {number} problemNs the longest that it had, or caused
 * @property {number} runningNs
 * @property {number} lifeNs
 */

// As the agent numbers them.
const THREAD_STATES =
    [ 'running', 'runnable', 'sleeping', 'disk wait', 'stopped', 'waiting', 'in kernel' ];
const WAKER_PHRASES = [ '', 'a thread', 'a thread outside the target', 'an interrupt', 'a timer' ];
const BEGAN_EARLIER = 1, IS_UNFINISHED = 2, WAS_THROTTLED = 4;
const PROBLEM_RANK = 0, IDLE_RANK = 2;
// A thread that runs for less of its life, and has no other waits, is only idle.
const LEAST_BUSY_SHARE = 0.01;

class Waits {
  /** @param {Side} side @param {Slots} slots @param {Frames} frames */
  constructor(side, slots, frames) {
    const {profile, rows} = side, {idle_samples = [], system_functions} = profile;
    this.side = side;
    this.slots = slots;
    this.frames = frames;
    this.groups = Waits.readGroups(profile);
    this.all = Waits.readWaits(profile, this.groups);
    this.systemFunctions = new Set(system_functions);
    /** A flag for each row of the samples. */
    this.isNotIdle = new Uint8Array(rows.length).fill(1);
    idle_samples.forEach(row => this.isNotIdle[row] = 0);
    /** @type {Lane[]} by thread */
    this.laneOf = [];
    /** Problems first. */
    this.lanes = this.makeLanes();
    /** @type {ReturnType<typeof stacksOf>?} */
    this.stacks = null;
  }

  /** @param {Profile} profile @returns {WaitGroup[]} */
  static readGroups({wait_groups : table = []}) {
    return Array.from({length : table.length / 6}, (_, i) => {
      const [rank, longest, count, threads, totalNs] =
          table.slice(6 * i + 1, 6 * i + 6).map(Number);
      return {phrase : String(table[6 * i]), rank, longest, count, threads, totalNs};
    });
  }

  /** @param {Profile} profile @param {WaitGroup[]} groups @returns {Wait[]} */
  static readWaits({waits = [], wait_notes: notes = [], wait_lead_ns = 0}, groups) {
    return Array.from({length : waits.length / 10}, (_, index) => {
      const at = 10 * index;
      return {
        index,
        startNs : waits[at] - wait_lead_ns,
        durationNs : waits[at + 1],
        runnableNs : waits[at + 2],
        state : THREAD_STATES[waits[at + 3]],
        cause : waits[at + 4],
        flags : waits[at + 5],
        thread : waits[at + 6],
        stack : waits[at + 7],
        wakerThread : waits[at + 8],
        wakerStack : waits[at + 9],
        group : groups[notes[4 * index]],
        origin : notes[4 * index + 1],
        wasIdle : notes[4 * index + 2] === 1,
        lengthNs : notes[4 * index + 3],
      };
    });
  }

  /** @param {number} thread */
  threadText(thread) {
    const {frame, tid} = this.side.threads[thread];
    return `${this.frames.names[frame]} (${tid})`;
  }

  makeLanes() {
    const {rows, threads} = this.side, {laneOf} = this;
    /** @type {Map<number, Lane>} */
    const byTid = new Map();
    threads.forEach(({tid}, thread) => {
      const lane = byTid.get(tid) ?? {
        label : '',
        threads : [],
        rows : [],
        waits : [],
        problemNs : 0,
        runningNs : 0,
        lifeNs : 0
      };
      lane.label = this.threadText(thread);
      lane.threads.push(thread);
      byTid.set(tid, laneOf[thread] = lane);
    });
    const running = rows.stateNames.indexOf('running');
    for (let row = 0; row < rows.length; row++) {
      const lane = laneOf[rows.threads[row]];
      lane.rows.push(row);
      lane.lifeNs += rows.times[row];
      lane.runningNs += rows.states[row] === running ? rows.times[row] : 0;
    }
    for (const wait of this.all) {
      const lane = laneOf[wait.thread], culprit = laneOf[this.all[wait.origin].wakerThread];
      lane.waits.push(wait);
      if (wait.group.rank === IDLE_RANK)
        continue;
      const weight = wait.group.rank === PROBLEM_RANK ? wait.lengthNs : 1;
      lane.problemNs = Math.max(lane.problemNs, weight);
      if (culprit)
        culprit.problemNs = Math.max(culprit.problemNs, weight + 1);
    }
    const lanes = [...byTid.values() ].filter(({rows, waits}) => rows.length || waits.length);
    lanes.forEach(({waits}) => waits.sort((a, b) => a.startNs - b.startNs));
    return lanes.sort((a, b) => b.problemNs - a.problemNs || b.runningNs - a.runningNs);
  }

  /** @param {Uint8Array} chosen a flag for each thread @param {boolean} hidesIdle */
  lanesOf(chosen, hidesIdle) {
    return this.lanes.filter(
        ({threads, problemNs, runningNs, lifeNs}) =>
            threads.some(thread => chosen[thread]) &&
            (!hidesIdle || problemNs || runningNs > LEAST_BUSY_SHARE * lifeNs));
  }

  /**
   * Innermost first.
   * @param {number} stack
   */
  framesOf(stack) {
    const {side, frames} = this,
                 {callers, locations} = this.stacks ?? (this.stacks = stacksOf(side.profile));
    const found = [];
    for (; stack !== NONE; stack = callers[stack])
      for (let site = side.siteStarts[locations[stack]];
           site < side.siteStarts[locations[stack] + 1]; site++) {
        const frame = side.siteFrames[site];
        found.push({
          name : frames.names[frame],
          place : side.place(site) || frames.modules[frame],
          isKernel : frames.kinds[frame] === 'kernel',
          isOwn : !this.systemFunctions.has(side.profile.lines[2 * site]),
        });
      }
    return found;
  }

  /**
   * What each row of the samples has of the waker's, during a wait. Where the page does not say,
   * that is all of the slots which the wait touches.
   * @param {Wait} wait
   * @returns {{isExact: boolean, valuesOf: (column: Column) => Float64Array}}
   */
  meanwhile({index, wakerThread, startNs, durationNs}) {
    const {slots, side : {rows, profile : {meanwhile = []}}} = this;
    const exact = {
      counts : new Float64Array(rows.length),
      times : new Float64Array(rows.length),
      events : new Float64Array(rows.length)
    };
    let isExact = false;
    for (let at = 0; at < meanwhile.length; at += 4)
      if (meanwhile[at] === index) {
        exact.counts[meanwhile[at + 1]] = meanwhile[at + 2];
        exact.times[meanwhile[at + 1]] = meanwhile[at + 3];
        isExact = true;
      }
    const isWakers = new Uint8Array(rows.length);
    this.laneOf[wakerThread]?.rows.forEach(row => isWakers[row] = 1);
    const range = {
      first : Math.floor(startNs / slots.slotNs),
      last : Math.floor((startNs + durationNs) / slots.slotNs)
    };
    return {
      isExact,
      valuesOf : column => isExact ? exact[column] : masked(slots.within(column, range), isWakers)
    };
  }
}
