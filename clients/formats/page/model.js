// From the embedded tables to trees of frames. Nothing here touches the document.
'use strict';

/**
 * Each table is a flat array of rows; page.h names the columns.
 * @typedef {object} Profile
 * @property {string} title
 * @property {string} quality
 * @property {string} host
 * @property {string} time_name
 * @property {string} event_name
 * @property {string} count_name
 * @property {string} count_unit
 * @property {number} start_unix_ns
 * @property {number} duration_ns
 * @property {(string|number)[]} mappings
 * @property {string[]} functions
 * @property {number[]} locations
 * @property {number[]} lines
 * @property {number[]} stacks
 * @property {(string|number)[]} threads
 * @property {string[]} [thread_groups]
 * @property {(string|number)[]} samples
 * @property {number} [slot_ns]
 * @property {string} [slots]
 */
/** @typedef {'native'|'kernel'|'jit'|'truncated'|'thread'|'state'|'root'} Kind */
/** @typedef {{id: number, name: string, kind: Kind, module: string, file: string}} Frame */
/**
 * @typedef {object} Thread
 * @property {Frame} frame
 * @property {number} tid
 * @property {string} cgroup
 * @property {string} container
 * @property {string} unit
 * @property {number} count in the selected range
 */
/**
 * @typedef {object} Sample
 * @property {number} row in the profile's table
 * @property {Thread} thread
 * @property {number} stack
 * @property {Frame?} state
 * @property {number} count in the selected range
 */
/** @typedef {{at: CallNode, now: number, old: number}} Climber */

/** Gives equal names one frame, in both profiles of a comparison. */
class Frames {
  constructor() {
    /** @type {Map<string, Frame>} */
    this.byKey = new Map();
    this.root = this.get('root', 'all');
  }

  /** @param {Kind} kind @param {string} name */
  get(kind, name, module = '', file = '') {
    const key = `${kind === 'jit' ? 'native' : kind} ${name}`;
    const frame = this.byKey.get(key) ?? {id : this.byKey.size, name, kind, module, file};
    this.byKey.set(key, frame);
    return frame;
  }
}

/** One profile, with its tables resolved to frames. */
class Side {
  /** @param {Profile} profile @param {Frames} frames */
  constructor(profile, frames) {
    this.profile = profile;
    this.total = 0;
    this.timeNs = 0;
    /** @type {Frame[][]} outermost first */
    this.locations = [];
    /** @type {Thread[]} */
    this.threads = [];
    /** @type {Sample[]} */
    this.samples = [];
    this.readLocations(frames);
    this.readSamples(frames);
    const slots = profile.slot_ns ? new Slots(profile, profile.slots ?? '', profile.slot_ns) : null;
    this.slots = slots && slots.length > 1 ? slots : null;
  }

  /**
   * Makes every count and total that of the range.
   * @param {SlotRange?} selected
   */
  select(selected) {
    const {slots} = this;
    if (!slots)
      return;
    const range = selected ?? {first : 0, last : slots.length - 1};
    this.total = slots.sum(slots.counts, range);
    this.timeNs = slots.sum(slots.times, range);
    for (const thread of this.threads)
      thread.count = 0;
    for (const sample of this.samples) {
      sample.count = slots.sum(slots.counts, range, sample.row, sample.row + 1);
      sample.thread.count += sample.count;
    }
  }

  /** @param {Frames} frames */
  readLocations(frames) {
    const {mappings, functions, locations, lines} = this.profile;
    /** @type {Kind[]} */
    const kinds = [ 'native', 'kernel', 'jit' ];
    for (let at = 0, line = 0; at < locations.length; at += 3) {
      const mapping = locations[at] * 6;
      const path = mapping < 0 ? '' : String(mappings[mapping]);
      const module = path.slice(path.lastIndexOf('/') + 1);
      const kind = mapping < 0 ? 'native' : kinds[Number(mappings[mapping + 5])];
      const chain = [];
      for (let left = locations[at + 2]; left > 0; left--, line += 2) {
        const name = functions[lines[line] * 3] || '[unknown]';
        const file = functions[lines[line] * 3 + 2];
        chain.push(frames.get(name === '[truncated]' ? 'truncated' : kind, name, module, file));
      }
      this.locations.push(chain.reverse());
    }
  }

  /** @param {Frames} frames */
  readSamples(frames) {
    const {threads, thread_groups = [], samples} = this.profile;
    for (let at = 0; at < threads.length; at += 3) {
      const comm = String(threads[at]);
      const frame = frames.get('thread', comm.trim() ? comm : '[unnamed]');
      const [cgroup = '', container = '', unit = ''] = thread_groups.slice(at, at + 3);
      this.threads.push({frame, tid : Number(threads[at + 2]), cgroup, container, unit, count : 0});
    }
    for (let at = 0; at < samples.length; at += 6) {
      const thread = this.threads[Number(samples[at])];
      const label = samples[at + 2];
      const state = label && label !== 'running' ? frames.get('state', `[${label}]`) : null;
      const count = Number(samples[at + 3]);
      if (count)
        this.samples.push({row : at / 6, thread, stack : Number(samples[at + 1]), state, count});
      thread.count += count;
      this.total += count;
      this.timeNs += Number(samples[at + 4]);
    }
    // Building a tree reuses the last path to each stack, which holds within one thread name.
    this.samples.sort((a, b) => a.thread.frame.id - b.thread.frame.id);
  }
}

/** A call path. `now` and `old` are its totals; a single profile has only `now`. */
class CallNode {
  /** @param {Frame} frame @param {CallNode?} parent @param {boolean} inlined */
  constructor(frame, parent, inlined) {
    this.frame = frame;
    this.parent = parent;
    this.inlined = inlined;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
    this.id = 0;
    this.now = 0;
    this.old = 0;
    this.selfNow = 0;
    this.selfOld = 0;
    /** @type {CallNode[]} */
    this.known = [];
    /** @type {Climber[]?} in an inverted tree, the paths that are not yet split into children */
    this.climbers = null;
    parent?.known.push(this);
  }

  /**
   * An inverted tree can be as large as stacks times depth, so it grows only where it is seen.
   * @returns {CallNode[]}
   */
  get children() {
    if (!this.climbers)
      return this.known;
    /** @type {Map<Frame, CallNode>} */
    const callers = new Map();
    for (const climber of this.climbers) {
      const {frame, parent, inlined} = climber.at;
      if (!parent)
        continue;
      const caller = callers.get(frame) ?? new CallNode(frame, this, inlined);
      callers.set(frame, caller);
      caller.inlined = caller.inlined && inlined;
      caller.now += climber.now;
      caller.old += climber.old;
      climber.at = parent;
      (caller.climbers ?? (caller.climbers = [])).push(climber);
    }
    this.climbers = null;
    return this.known.sort((a, b) => b.now + b.old - a.now - a.old);
  }

  /** @returns {CallNode[]} from the root to this node */
  path() {
    const path = [];
    for (let node = /** @type {CallNode?} */ (this); node; node = node.parent)
      path.push(node);
    return path.reverse();
  }
}

/** The chosen threads' call paths, merged by name. */
class CallTree {
  /**
   * @param {Frames} frames
   * @param {Side[]} sides the profile, then the old one in a comparison
   * @param {Set<Thread>} chosen
   * @param {boolean} byThread
   */
  constructor(frames, sides, chosen, byThread) {
    this.root = new CallNode(frames.root, null, false);
    /** Parents come before their children. */
    this.nodes = [ this.root ];
    this.frameCount = frames.byKey.size;
    this.depth = 0;
    /** @type {Map<number, CallNode>} every child but a first one, by parent and frame */
    this.edges = new Map();
    /** The samples of each side, and the node that each one ends at. */
    this.parts = sides.map(side => {
      const samples = side.samples.filter(sample => chosen.has(sample.thread));
      return {samples, leaves : this.addPaths(side, samples, byThread)};
    });
    this.edges.clear();
    for (const node of this.nodes) {
      if (node.known.length > 1)
        node.known.sort((a, b) => a.frame.name < b.frame.name ? -1 : 1);
      this.depth = Math.max(this.depth, node.depth);
    }
    this.weigh();
  }

  /** Sums the samples' counts. The paths are those of all time, so a new range needs only this. */
  weigh() {
    for (const node of this.nodes)
      node.now = node.old = node.selfNow = node.selfOld = 0;
    const [now, old] = this.parts;
    now.samples.forEach(({count}, i) => now.leaves[i].selfNow += count);
    old?.samples.forEach(({count}, i) => old.leaves[i].selfOld += count);
    for (let i = this.nodes.length; i-- > 0;) {
      const node = this.nodes[i];
      node.now += node.selfNow;
      node.old += node.selfOld;
      if (node.parent) {
        node.parent.now += node.now;
        node.parent.old += node.old;
      }
    }
  }

  /** @param {CallNode} parent @param {Frame} frame */
  child(parent, frame, inlined = false) {
    const first = parent.known[0];
    const key = parent.id * this.frameCount + frame.id;
    let node = !first || first.frame === frame ? first : this.edges.get(key);
    if (!node) {
      node = new CallNode(frame, parent, inlined);
      node.id = this.nodes.push(node) - 1;
      if (first)
        this.edges.set(key, node);
    }
    node.inlined = node.inlined && inlined;
    return node;
  }

  /** @param {Side} side @param {Sample[]} samples @param {boolean} byThread */
  addPaths(side, samples, byThread) {
    const stacks = side.profile.stacks;
    // For each stack, the node that it last led to, and the node that this path started from.
    const ends = new Int32Array(stacks.length / 2);
    const origins = new Int32Array(stacks.length / 2).fill(-1);
    return samples.map(({thread, stack, state}) => {
      const origin = byThread || stack < 0 ? this.child(this.root, thread.frame) : this.root;
      const pending = [];
      let at = stack;
      for (; at >= 0 && origins[at] !== origin.id; at = stacks[at * 2])
        pending.push(at);
      let node = at < 0 ? origin : this.nodes[ends[at]];
      for (const next of pending.reverse()) {
        const chain = side.locations[stacks[next * 2 + 1]];
        for (let i = 0; i < chain.length; i++)
          node = this.child(node, chain[i], i > 0);
        ends[next] = node.id;
        origins[next] = origin.id;
      }
      return state ? this.child(node, state) : node;
    });
  }

  /** The root of the same paths, read from the running function out to its callers. */
  invert() {
    const root = new CallNode(this.root.frame, null, false);
    root.now = this.root.now;
    root.old = this.root.old;
    root.climbers = this.nodes.filter(node => node.selfNow || node.selfOld)
                        .map(node => ({at : node, now : node.selfNow, old : node.selfOld}));
    return root;
  }

  /**
   * The samples with a matching frame anywhere in their stack, each counted once.
   * @param {Set<Frame>} matches
   */
  matched(matches) {
    const covered = new Uint8Array(this.nodes.length);
    const sum = {now : 0, old : 0};
    for (const node of this.nodes) {
      if (node.parent && covered[node.parent.id]) {
        covered[node.id] = 1;
      } else if (matches.has(node.frame)) {
        covered[node.id] = 1;
        sum.now += node.now;
        sum.old += node.old;
      }
    }
    return sum;
  }

  /**
   * The profile's samples, of all time, that lie under a path and have a matching frame.
   * @param {Frame[]} path from below the root
   * @param {boolean} inverted
   * @param {Set<Frame>?} matches
   */
  samplesUnder(path, inverted, matches) {
    // For each node: whether it or a caller matches, and whether its path agrees with `path`.
    const isMatched = new Uint8Array(this.nodes.length), agrees = new Uint8Array(this.nodes.length);
    for (const {id, parent, frame, depth} of this.nodes) {
      isMatched[id] = Number(!matches || (parent && isMatched[parent.id]) || matches.has(frame));
      agrees[id] = Number(
          !parent || (agrees[parent.id] && (depth > path.length || frame === path[depth - 1])));
    }
    /** @param {CallNode} leaf */
    const isUnder = leaf => {
      if (!inverted)
        return leaf.depth >= path.length && agrees[leaf.id];
      let depth = 0;
      for (let at = leaf; at.parent && at.frame === path[depth]; at = at.parent)
        depth++;
      return depth === path.length;
    };
    const {samples, leaves} = this.parts[0];
    return samples.filter((_, i) => isMatched[leaves[i].id] && isUnder(leaves[i]));
  }
}
