// The forest as a flame graph shows it: paths merged by name, from the roots or from the running
// functions. A tree of either kind can have millions of paths, so it grows only where it is seen.
'use strict';

/** @typedef {{inverted: boolean, byThread: boolean}} Shape */

/** A call path. `now` and `old` are its totals. */
class CallNode {
  /** @param {number} frame @param {CallNode?} parent @param {number} now @param {number} old */
  constructor(frame, parent, now, old) {
    this.frame = frame;
    this.parent = parent;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
    this.now = now;
    this.old = old;
    this.inlined = Boolean(parent);
    /** @type {number[]} the nodes of the forest that it merges */
    this.members = [];
    /** @type {number[]} in an inverted view, for each member, the node whose own weight it has */
    this.origins = [];
    /** @type {CallNode[]} in order: all that weigh `least` or more, and any that were asked for */
    this.children = [];
    this.least = Infinity;
    /** Of all its children, known or not. */
    this.childCount = 0;
    this.childWeight = 0;
  }

  /** @returns {CallNode[]} from the root to this node */
  path() {
    const path = [];
    for (let node = /** @type {CallNode?} */ (this); node; node = node.parent)
      path.push(node);
    return path.reverse();
  }
}

/** Room to sort a node's children by frame, which all views of a forest share. */
class Scratch {
  /** @param {Forest} forest */
  constructor({length, frames}) {
    this.nodes = new Int32Array(length);
    this.origins = new Int32Array(length);
    this.frames = new Int32Array(frames.length);
    // By frame, and zero between uses.
    this.now = new Float64Array(frames.length);
    this.old = new Float64Array(frames.length);
    this.places = new Int32Array(frames.length);
  }
}

class View {
  /**
   * @param {Forest} forest
   * @param {Scratch} scratch
   * @param {Weights} weights
   * @param {Shape} shape
   * @param {Pair} scales what each profile's weight counts for in a width
   */
  constructor(forest, scratch, weights, {inverted, byThread}, scales, heaviestFirst = false) {
    this.forest = forest;
    this.scratch = scratch;
    this.weights = weights;
    this.inverted = inverted;
    this.byThread = byThread;
    this.scales = scales;
    this.heaviestFirst = heaviestFirst || inverted;
    this.root = new CallNode(forest.frames.root, null, 0, 0);
    for (const root of forest.roots)
      this.root[root < forest.firstOld ? 'now' : 'old'] += weights.total[root];
  }

  /** @param {Pair} pair */
  weigh({now, old}) {
    return now * this.scales.now + old * this.scales.old;
  }

  /**
   * Puts the nodes that come next in `scratch`, and returns how many.
   * @param {CallNode} node
   */
  gatherCallees(node) {
    const {roots, sites, firstChild, nextSibling} = this.forest, {total} = this.weights;
    const {nodes, origins} = this.scratch;
    let count = 0;
    for (const member of node.parent ? node.members : roots) {
      const isShown = !node.parent && (this.byThread || sites[member] !== THREAD_ROOT);
      for (let at = isShown ? member : firstChild[member]; at !== NONE; at = nextSibling[at]) {
        nodes[count] = origins[count] = at;
        count += Number(total[at] > 0);
      }
    }
    return count;
  }

  /**
   * The same for an inverted view.
   * @param {CallNode} node
   */
  gatherCallers({parent, members, origins: known}) {
    const {parents, sites} = this.forest, {self} = this.weights, {nodes, origins} = this.scratch;
    let count = 0;
    for (let at = 0; !parent && at < self.length; at++) {
      nodes[count] = origins[count] = at;
      count += Number(self[at] > 0);
    }
    for (let i = 0; i < members.length; i++) {
      const caller = parents[members[i]];
      if (caller !== NONE && (this.byThread || sites[caller] !== THREAD_ROOT)) {
        nodes[count] = caller;
        origins[count++] = known[i];
      }
    }
    return count;
  }

  /**
   * Sums what has been gathered by frame, and returns the frames.
   * @param {number} count
   */
  sumByFrame(count) {
    const {nodes, origins, frames, now, old} = this.scratch, {frameOf, firstOld} = this.forest;
    const values = this.inverted ? this.weights.self : this.weights.total;
    let frameCount = 0;
    for (let i = 0; i < count; i++) {
      const frame = frameOf[nodes[i]];
      if (now[frame] === 0 && old[frame] === 0)
        frames[frameCount++] = frame;
      (nodes[i] < firstOld ? now : old)[frame] += values[origins[i]];
    }
    return frames.subarray(0, frameCount);
  }

  /** @param {CallNode} node @param {number} least @param {number} wanted a frame, or NONE */
  expand(node, least, wanted) {
    const {forest, scales} = this, {nodes, origins, now, old, places} = this.scratch;
    const count = this.inverted ? this.gatherCallers(node) : this.gatherCallees(node);
    const frames = this.sumByFrame(count), known = new Set(node.children.map(({frame}) => frame));
    /** @type {CallNode[]} */
    const made = [];
    node.childCount = node.childWeight = 0;
    for (let i = 0; i < frames.length; i++) {
      const frame = frames[i], weight = now[frame] * scales.now + old[frame] * scales.old;
      if (weight && (weight >= least || frame === wanted) && !known.has(frame))
        places[frame] = made.push(new CallNode(frame, node, now[frame], old[frame]));
      node.childCount += Number(weight > 0);
      node.childWeight += weight;
      now[frame] = old[frame] = 0;
    }
    for (let i = 0; made.length && i < count; i++) {
      const place = places[forest.frameOf[nodes[i]]];
      if (!place)
        continue;
      const child = made[place - 1];
      child.members.push(nodes[i]);
      if (this.inverted)
        child.origins.push(origins[i]);
      if (child.inlined)
        child.inlined = forest.sideOf(nodes[i]).isInlined[forest.sites[nodes[i]]] === 1;
    }
    made.forEach(({frame}) => places[frame] = 0);
    const {names} = forest.frames;
    node.least = Math.min(node.least, least);
    node.children = node.children.concat(made).sort(
        (a, b) => (this.heaviestFirst && this.weigh(b) - this.weigh(a)) ||
                  (names[a.frame] < names[b.frame] ? -1 : 1));
  }

  /**
   * Those that weigh at least this much, and perhaps some others.
   * @param {CallNode} node
   * @param {number} least
   */
  children(node, least) {
    if (least < node.least && (node.least === Infinity || node.children.length < node.childCount))
      this.expand(node, least, NONE);
    return node.children;
  }

  /**
   * As far along the path as the view goes.
   * @param {number[]} path frames, from below the root
   */
  follow(path) {
    let node = this.root;
    for (const frame of path) {
      const find = () => node.children.find(child => child.frame === frame);
      if (!find())
        this.expand(node, Infinity, frame);
      const next = find();
      if (!next)
        break;
      node = next;
    }
    return node;
  }

  /** @param {CallNode} node @returns {Pair} */
  selfOf({members}) {
    const self = {now : 0, old : 0};
    for (const member of members)
      self[member < this.forest.firstOld ? 'now' : 'old'] += this.weights.self[member];
    return self;
  }

  /**
   * The file and line of its heaviest member.
   * @param {CallNode} node
   */
  placeOf({members}) {
    const {total} = this.weights;
    return members.length
               ? this.forest.placeOf(members.reduce((a, b) => total[b] > total[a] ? b : a))
               : '';
  }

  /**
   * For each side, a flag for each row that lies under the node, which is not the root.
   * @param {CallNode} node
   */
  rowsUnder(node) {
    const {forest, inverted} = this, flags = new Uint8Array(forest.length);
    for (const at of inverted ? node.origins : node.members)
      flags[at] = 1;
    if (!inverted)
      forest.spreadDown(flags);
    return forest.sides.map(({leaves, owners}) => flagsAt(flags, inverted ? owners : leaves));
  }
}
