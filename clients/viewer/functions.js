// Questions about functions, wherever they were called from. Each counts a sample once, however
// often a recursion has the function on its stack.
'use strict';

/** @typedef {{frame: number, pair: Pair}} Neighbour */
/** @typedef {{place: string, self: Pair, total: Pair}} Line */

const MOST_MATCHED_PATHS = 1000;

/**
 * The first few of the numbers below `count` that pass, in order, and how many pass.
 * @param {number} count
 * @param {(index: number) => unknown} passes
 * @param {(a: number, b: number) => number} compare
 * @param {number} most
 */
function firstFew(count, passes, compare, most) {
  /** @type {number[]} */
  const few = [];
  let passed = 0;
  for (let index = 0, last = NONE; index < count; index++) {
    if (!passes(index))
      continue;
    passed++;
    if ((last === NONE || compare(index, last) < 0) && few.push(index) === 2 * most) {
      few.sort(compare).length = most;
      last = few[most - 1];
    }
  }
  return {few : few.sort(compare).slice(0, most), passed};
}

/** Self and total by frame, as `sonde report` has them. */
class Ranking {
  /** @param {Forest} forest @param {Weights} weights */
  constructor(forest, weights) {
    this.forest = forest;
    this.weights = weights;
    this.now = this.count(0, forest.firstOld);
    this.old = this.count(forest.firstOld, forest.length);
  }

  /** @param {number} first @param {number} end of the nodes of one profile */
  count(first, end) {
    const {frames, frameOf, sites, sameAbove} = this.forest, {weights} = this;
    const self = new Float64Array(frames.length), total = new Float64Array(frames.length);
    for (let node = first; node < end; node++) {
      self[frameOf[node]] += weights.self[node];
      if (sameAbove[node] === NONE && sites[node] !== THREAD_ROOT)
        total[frameOf[node]] += weights.total[node];
    }
    return {self, total};
  }

  /** @param {'self'|'total'} which @param {number} frame @returns {Pair} */
  of(which, frame) {
    return {now : this.now[which][frame], old : this.old[which][frame]};
  }

  /** @param {number} frame */
  lists(frame) {
    return this.now.total[frame] + this.old.total[frame] > 0 &&
           this.forest.frames.kinds[frame] !== 'state';
  }

  /**
   * Whether no caller of the node has both its frame and its key.
   * @param {number} node
   * @param {(node: number) => number} keyOf
   */
  isOutermost(node, keyOf) {
    const {sameAbove} = this.forest, key = keyOf(node);
    let above = sameAbove[node];
    while (above !== NONE && keyOf(above) !== key)
      above = sameAbove[above];
    return above === NONE;
  }

  /**
   * Its callers and its callees: for each frame, the weight of the samples with that call.
   * @param {number} frame
   */
  neighboursOf(frame) {
    const {
      frames,
      frameOf,
      parents,
      sites,
      firstChild,
      nextSibling,
      firstOfFrame,
      nextOfFrame,
      firstOld
    } = this.forest,
    {total} = this.weights;
    const [callers, callees] = [ 0, 1 ].map(
        () => ({now : new Float64Array(frames.length), old : new Float64Array(frames.length)}));
    /** @param {number} node */
    const callerOf = node => parents[node] === NONE || sites[parents[node]] === THREAD_ROOT
                                 ? NONE
                                 : frameOf[parents[node]];
    for (let node = firstOfFrame[frame]; node !== NONE; node = nextOfFrame[node]) {
      const side = node < firstOld ? 'now' : 'old';
      if (total[node] && callerOf(node) !== NONE && this.isOutermost(node, callerOf))
        callers[side][callerOf(node)] += total[node];
      for (let child = firstChild[node]; child !== NONE; child = nextSibling[child])
        if (total[child] && callerOf(child) !== NONE && this.isOutermost(child, callerOf))
          callees[side][frameOf[child]] += total[child];
    }
    return {callers, callees};
  }

  /** @param {number} frame @returns {Line[]} */
  linesOf(frame) {
    const {forest, weights} = this, {sites, firstOfFrame, nextOfFrame} = forest;
    /** @type {Map<string, number>} */
    const indexes = new Map();
    /** @type {Line[]} */
    const lines = [];
    // For each site, its index in `lines` plus one.
    const known = forest.sides.map(({siteFrames}) => new Int32Array(siteFrames.length));
    /** @param {number} node */
    const lineOf = node => {
      const bySite = known[node < forest.firstOld ? 0 : 1];
      if (!bySite[sites[node]]) {
        const place = forest.placeOf(node), self = {now : 0, old : 0};
        indexes.set(place, bySite[sites[node]] =
                               indexes.get(place) ?? lines.push({place, self, total : {...self}}));
      }
      return bySite[sites[node]] - 1;
    };
    for (let node = firstOfFrame[frame]; node !== NONE; node = nextOfFrame[node]) {
      if (sites[node] < 0 || !weights.total[node])
        continue;
      const line = lines[lineOf(node)], side = node < forest.firstOld ? 'now' : 'old';
      line.self[side] += weights.self[node];
      if (this.isOutermost(node, lineOf))
        line.total[side] += weights.total[node];
    }
    return lines.filter(({place}) => /:\d+$/.test(place));
  }
}

/**
 * Plain text in any letter case, or a regular expression between slashes. Throws for a bad one.
 * @param {string} query
 */
function patternFor(query) {
  const [, source, flags] = /^\/(.+)\/(i?)$/.exec(query) ?? [];
  return source ? new RegExp(source, flags) : new RegExp(escapeForPattern(query), 'i');
}

/** @param {string} text */
function escapeForPattern(text) {
  return text.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&');
}

/** What a search finds. Threads' names are left out, as only some views show them. */
class Matches {
  /** @param {Forest} forest @param {RegExp} pattern */
  constructor(forest, pattern) {
    this.forest = forest;
    const {names, kinds} = forest.frames, {frameOf, parents, length} = forest;
    /** A flag for each frame. */
    this.frames = new Uint8Array(names.length);
    for (let frame = 0; frame < names.length; frame++)
      this.frames[frame] = Number(pattern.test(names[frame]) && kinds[frame] !== 'thread' &&
                                  kinds[frame] !== 'root');
    /** A flag for each node that matches, or has a caller that does. */
    const covered = this.covered = new Uint8Array(length), outermost = new Int32Array(length);
    let count = 0;
    for (let node = 0, {frames} = this; node < length; node++) {
      if (parents[node] !== NONE && covered[parents[node]])
        covered[node] = 1;
      else if (frames[frameOf[node]])
        covered[outermost[count++] = node] = 1;
    }
    /** The nodes that match, and have no caller that does. */
    this.outermost = outermost.subarray(0, count);
  }

  /** @param {Weights} weights @returns {Pair} */
  sum({total}) {
    const {outermost, forest : {firstOld}} = this;
    let now = 0, old = 0;
    for (let i = 0; i < outermost.length; i++) {
      if (outermost[i] < firstOld)
        now += total[outermost[i]];
      else
        old += total[outermost[i]];
    }
    return {now, old};
  }

  /**
   * For each node of a view, the part of its width that leads on to a match, from 0 to 1.
   * @param {View} view
   * @returns {(node: CallNode) => number}
   */
  leadsIn(view) {
    const {forest, covered, outermost} = this, {self, total} = view.weights,
                            {now, old} = view.scales;
    const below = new Float64Array(view.inverted ? 0 : forest.length);
    for (let i = 0; below.length && i < outermost.length; i++)
      below[outermost[i]] = total[outermost[i]];
    forest.sumUp(below);
    /** @type {Map<CallNode, number>} */
    const known = new Map();
    /** @param {CallNode} node */
    const measure = ({members, origins}) => {
      let sum = 0;
      for (let i = 0; i < members.length; i++)
        sum += (members[i] < forest.firstOld ? now : old) *
               (view.inverted ? covered[members[i]] * self[origins[i]] : below[members[i]]);
      return sum;
    };
    return node => {
      const part = known.get(node) ?? share(measure(node), view.weigh(node));
      known.set(node, part);
      return part;
    };
  }

  /**
   * The heaviest call paths that end in a match, and whether they are all.
   * @param {Weights} weights
   * @param {boolean} byThread
   */
  paths({total}, byThread) {
    const {outermost} = this;
    const {few, passed} =
        firstFew(outermost.length, at => total[outermost[at]],
                 (a, b) => total[outermost[b]] - total[outermost[a]], MOST_MATCHED_PATHS);
    /** @type {Map<string, {path: number[], weight: number}>} */
    const merged = new Map();
    for (const node of few.map(at => outermost[at])) {
      const path = this.forest.pathOf(node, byThread), key = path.join();
      merged.set(key, {path, weight : total[node] + (merged.get(key)?.weight ?? 0)});
    }
    const paths = [...merged.values() ].sort((a, b) => b.weight - a.weight).map(({path}) => path);
    return {paths, isAll : passed === few.length};
  }
}
