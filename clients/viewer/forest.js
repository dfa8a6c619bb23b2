// Every stack of a page's profiles, as nodes in flat arrays: a tree for each profile and thread
// name. Paths of the same names are not merged here. A view does that, for the few that it shows.
'use strict';

/**
 * @typedef {'native'|'kernel'|'jit'|'runtime'|'truncated'|'thread'|'state'|'root'} Kind
 * @typedef {{frame: number, tid: number, cgroup: string, container: string, unit: string}} Thread
 */

const NONE = -1;
// Sites of nodes that are not code. Only a view by thread shows the root of a thread's stacks.
const THREAD_ROOT = -1, NO_SITE = -2;
const GAP_NAMES = [ '[truncated]', '[rare stacks]' ];

/** Numbers the names. As in `sonde report`, a function is its name, in the kernel or not. */
class Frames {
  constructor() {
    /** @type {string[]} */
    this.names = [];
    /** @type {Kind[]} */
    this.kinds = [];
    /** @type {string[]} */
    this.modules = [];
    /** @type {Partial<Record<Kind, Map<string, number>>>} */
    this.byName = {};
    this.root = this.add('root', 'all');
  }

  get length() {
    return this.names.length;
  }

  /** @param {Kind} kind @param {string} name */
  add(kind, name, module = '') {
    const space = kind === 'jit' || kind === 'runtime' ? 'native' : kind;
    const known = this.byName[space] ?? (this.byName[space] = new Map());
    let frame = known.get(name);
    if (frame === undefined) {
      known.set(name, frame = this.names.push(name) - 1);
      this.kinds.push(kind);
      this.modules.push(module);
    }
    return frame;
  }
}

/** One profile. A site is a row of its table of lines. */
class Side {
  /** @param {Profile} profile @param {Frames} frames */
  constructor(profile, frames) {
    this.profile = profile;
    this.rows = new Rows(profile);
    const slots = profile.slot_ns ? new Slots(profile, this.rows, profile.slot_ns) : null;
    this.slots = slots && slots.length > 1 ? slots : null;
    /** The first site of each location, and the end of the last. */
    this.siteStarts = new Int32Array(profile.locations.length / 3 + 1);
    this.siteFrames = new Int32Array(profile.lines.length / 2);
    this.isInlined = new Uint8Array(profile.lines.length / 2);
    this.readLocations(frames);
    /** @type {Thread[]} */
    this.threads = [];
    const {threads, thread_groups = []} = profile;
    for (let at = 0; at < threads.length; at += 3) {
      const comm = String(threads[at]),
            frame = frames.add('thread', comm.trim() ? comm : '[unnamed]');
      const [cgroup = '', container = '', unit = ''] = thread_groups.slice(at, at + 3);
      this.threads.push({frame, tid : Number(threads[at + 2]), cgroup, container, unit});
    }
    this.stateFrames = this.rows.stateNames.map(
        name => name && name !== 'running' ? frames.add('state', `[${name}]`) : NONE);
    /** By row: the node that it ends at, and the function that it counts for. */
    this.leaves = new Int32Array(this.rows.length);
    this.owners = new Int32Array(this.rows.length);
  }

  /** @param {Frames} frames */
  readLocations(frames) {
    const {mappings, functions, locations, lines} = this.profile;
    /** @type {Kind[]} */
    const kinds = [ 'native', 'kernel', 'jit', 'runtime' ];
    const modules = mappings.filter((_, at) => at % 6 === 0)
                        .map(path => String(path).slice(String(path).lastIndexOf('/') + 1));
    for (let location = 0, site = 0; location * 3 < locations.length; location++) {
      const mapping = locations[location * 3], end = site + locations[location * 3 + 2];
      const kind = mapping < 0 ? 'native' : kinds[Number(mappings[mapping * 6 + 5])];
      for (; site < end; site++) {
        const name = functions[lines[site * 2] * 3] || '[unknown]';
        this.siteFrames[site] = frames.add(GAP_NAMES.includes(name) ? 'truncated' : kind, name,
                                           mapping < 0 ? '' : modules[mapping]);
        this.isInlined[site] = Number(site < end - 1);
      }
      this.siteStarts[location + 1] = end;
    }
  }

  /**
   * As FILE:LINE, or as much of that as is known.
   * @param {number} site
   */
  place(site) {
    const {functions, lines} = this.profile;
    const file = functions[lines[site * 2] * 3 + 2], line = lines[site * 2 + 1];
    return line ? `${file}:${line}` : file;
  }

  /** The rows, with those of one thread name together. */
  rowsByName() {
    const {threads, length} = this.rows, order = new Int32Array(length);
    const names =
        new Map([...new Set(this.threads.map(({frame}) => frame)) ].map((f, i) => [f, i]));
    const nameOf = Int32Array.from(this.threads, ({frame}) => names.get(frame) ?? 0);
    const next = new Int32Array(names.size + 1);
    for (let row = 0; row < length; row++)
      next[nameOf[threads[row]] + 1]++;
    for (let name = 1; name < next.length; name++)
      next[name] += next[name - 1];
    for (let row = 0; row < length; row++)
      order[next[nameOf[threads[row]]]++] = row;
    return order;
  }
}

/** A node comes after its parent. */
class Forest {
  /** @param {Profile[]} profiles the profile, then the old one in a comparison */
  constructor(profiles) {
    this.frames = new Frames();
    this.sides = profiles.map(profile => new Side(profile, this.frames));
    this.length = 0;
    this.parents = new Int32Array();
    this.frameOf = new Int32Array();
    this.sites = new Int32Array();
    /** @type {number[]} */
    this.roots = [];
    this.addSide(this.sides[0]);
    /** Nodes from this one on are the old profile's. */
    this.firstOld = this.length;
    this.sides.slice(1).forEach(side => this.addSide(side));

    this.firstChild = new Int32Array(this.length).fill(NONE);
    this.nextSibling = new Int32Array(this.length).fill(NONE);
    /** The nearest caller with the same frame, by which recursion is counted once. */
    this.sameAbove = new Int32Array(this.length);
    /** Lists of the nodes of each frame. */
    this.firstOfFrame = new Int32Array(this.frames.length).fill(NONE);
    this.nextOfFrame = new Int32Array(this.length);
    this.link();
    this.depth = this.findRecursion();
  }

  /** @param {number} more */
  reserve(more) {
    if (this.length + more <= this.parents.length)
      return;
    for (const name of /** @type {const} */ ([ 'parents', 'frameOf', 'sites' ])) {
      const longer = new Int32Array(Math.ceil((this.length + more) * 1.5));
      longer.set(this[name]);
      this[name] = longer;
    }
  }

  /** @param {number} parent @param {number} frame @param {number} site */
  add(parent, frame, site) {
    if (this.length === this.parents.length)
      this.reserve(1);
    this.parents[this.length] = parent;
    this.frameOf[this.length] = frame;
    this.sites[this.length] = site;
    if (parent === NONE)
      this.roots.push(this.length);
    return this.length++;
  }

  /** @param {Side} side */
  addSide(side) {
    const {rows, threads, siteStarts, siteFrames, stateFrames, leaves, owners} = side;
    const {callers, locations} = stacksOf(side.profile), order = side.rowsByName();
    // The node that each stack last led to. One from before `root` is of another thread name.
    const ends = new Int32Array(callers.length).fill(NONE),
          pending = new Int32Array(callers.length);
    this.reserve(callers.length + 1);
    for (let i = 0, root = NONE; i < order.length; i++) {
      const row = order[i], name = threads[rows.threads[row]].frame;
      if (root === NONE || this.frameOf[root] !== name)
        root = this.add(NONE, name, THREAD_ROOT);
      let stack = rows.stacks[row], count = 0;
      for (; stack !== NONE && ends[stack] < root; stack = callers[stack])
        pending[count++] = stack;
      let node = stack !== NONE ? ends[stack] : count ? root : this.add(NONE, name, NO_SITE);
      while (count > 0) {
        const location = locations[stack = pending[--count]];
        for (let site = siteStarts[location + 1] - 1; site >= siteStarts[location]; site--)
          node = this.add(node, siteFrames[site], site);
        ends[stack] = node;
      }
      const state = stateFrames[rows.states[row]];
      owners[row] = node;
      leaves[row] = state === NONE ? node : this.add(node, state, NO_SITE);
    }
  }

  link() {
    const {parents, frameOf, firstChild, nextSibling, firstOfFrame, nextOfFrame} = this;
    for (let node = this.length - 1; node >= 0; node--) {
      nextOfFrame[node] = firstOfFrame[frameOf[node]];
      firstOfFrame[frameOf[node]] = node;
      if (parents[node] !== NONE) {
        nextSibling[node] = firstChild[parents[node]];
        firstChild[parents[node]] = node;
      }
    }
  }

  /** Walks depth first, and returns the greatest depth. */
  findRecursion() {
    const {parents, frameOf, firstChild, nextSibling, sameAbove} = this;
    const innermost = new Int32Array(this.frames.length).fill(NONE);
    let deepest = 0;
    for (const root of this.roots) {
      for (let node = root, depth = 1; node !== NONE; depth++) {
        sameAbove[node] = innermost[frameOf[node]];
        innermost[frameOf[node]] = node;
        deepest = Math.max(deepest, depth);
        let next = firstChild[node];
        for (; node !== NONE && next === NONE; node = parents[node], depth--) {
          innermost[frameOf[node]] = sameAbove[node];
          next = nextSibling[node];
        }
        node = next;
      }
    }
    return deepest;
  }

  /** @param {number} node */
  sideOf(node) {
    return this.sides[node < this.firstOld ? 0 : 1];
  }

  /** @param {number} node */
  placeOf(node) {
    return this.sites[node] < 0 ? '' : this.sideOf(node).place(this.sites[node]);
  }

  /**
   * The frames from a root to the node.
   * @param {number} node
   * @param {boolean} byThread
   */
  pathOf(node, byThread) {
    const path = [];
    for (; node !== NONE; node = this.parents[node])
      if (byThread || this.sites[node] !== THREAD_ROOT)
        path.push(this.frameOf[node]);
    return path.reverse();
  }

  /**
   * Flags all that lies below a flagged node too.
   * @param {Uint8Array} flags
   */
  spreadDown(flags) {
    const {parents} = this;
    for (let node = 0; node < flags.length; node++)
      if (parents[node] !== NONE)
        flags[node] |= flags[parents[node]];
    return flags;
  }

  /**
   * Adds each node's value to those of its callers.
   * @param {Float64Array} values
   */
  sumUp(values) {
    const {parents} = this;
    for (let node = values.length - 1; node >= 0; node--)
      if (parents[node] !== NONE)
        values[parents[node]] += values[node];
    return values;
  }
}

/** What some of the samples come to at each node. */
class Weights {
  /** @param {Forest} forest @param {Float64Array[]} rows the weight of each row of each side */
  constructor(forest, rows) {
    this.rows = rows;
    /** Time in a state such as "sleeping" belongs to the function that waited. */
    const self = this.self = new Float64Array(forest.length);
    const total = new Float64Array(forest.length);
    forest.sides.forEach(({leaves, owners}, side) => {
      const values = rows[side];
      for (let row = 0; row < values.length; row++) {
        self[owners[row]] += values[row];
        total[leaves[row]] += values[row];
      }
    });
    this.total = forest.sumUp(total);
  }
}

/** @param {Float64Array} values @param {Uint8Array} flags */
function masked(values, flags) {
  const kept = new Float64Array(values.length);
  for (let i = 0; i < kept.length; i++)
    kept[i] = values[i] * flags[i];
  return kept;
}

/**
 * For each index, its flag.
 * @param {Uint8Array} flags
 * @param {Int32Array} indexes
 */
function flagsAt(flags, indexes) {
  const found = new Uint8Array(indexes.length);
  for (let i = 0; i < found.length; i++)
    found[i] = flags[indexes[i]];
  return found;
}

/** @param {Uint8Array} flags @param {Uint8Array} [others] */
function both(flags, others = flags) {
  const common = new Uint8Array(flags.length);
  for (let i = 0; i < common.length; i++)
    common[i] = flags[i] & others[i];
  return common;
}
