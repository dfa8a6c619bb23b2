// CPU use, from two lists of processes.
'use strict';

/**
 * @typedef {object} Process
 * @property {number} pid
 * @property {number} parent_pid
 * @property {string} comm
 * @property {string} command
 * @property {string} cgroup
 * @property {number} age_ns
 * @property {number} cpu_ns
 * @property {number} children_cpu_ns
 * @property {number} rss_bytes
 */
/** @typedef {{own: number, children: number}} Load in percent of one core */

/**
 * Descendants that are in only one of the lists, or in neither, count for their nearest ancestor
 * that is in both. A build is then seen at `make`, though each compiler is gone at once.
 * @param {Process[]} before
 * @param {Process[]} after
 * @param {number} intervalNs
 */
function loadsBetween(before, after, intervalNs) {
  const earlier = new Map(before.map(each => [each.pid, each]));
  /** @type {Map<number, Load>} */
  const loads = new Map(), lasting = new Set();
  /** @param {number} timeNs */
  const percent = timeNs => 100 * timeNs / intervalNs;
  for (const {pid, age_ns, cpu_ns, children_cpu_ns} of after) {
    const was = earlier.get(pid), isSame = was && was.age_ns <= age_ns && was.cpu_ns <= cpu_ns;
    if (isSame)
      lasting.add(pid);
    loads.set(pid, {
      own : percent(cpu_ns - (isSame ? was.cpu_ns : 0)),
      children : isSame ? percent(children_cpu_ns - was.children_cpu_ns) : 0,
    });
  }
  // A process that has ended brings its whole life to its parent, and not only this interval.
  for (const [list, sign] of /** @type {const} */ ([ [ before, -1 ], [ after, 1 ] ])) {
    const parents = new Map(list.map(({pid, parent_pid}) => [pid, parent_pid]));
    for (const {pid, cpu_ns, children_cpu_ns} of list.filter(({pid}) => !lasting.has(pid))) {
      let ancestor = parents.get(pid);
      for (let steps = 0; ancestor && !lasting.has(ancestor) && steps < list.length; steps++)
        ancestor = parents.get(ancestor);
      const load = loads.get(ancestor ?? 0);
      if (load)
        load.children += sign * percent(cpu_ns + children_cpu_ns);
    }
  }
  loads.forEach(load => load.children = Math.max(0, load.children));
  return loads;
}
