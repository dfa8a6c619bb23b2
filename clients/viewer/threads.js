// The thread filter: units, containers, cgroups, thread names and single threads, busiest first.
'use strict';

/** @typedef {{side: number, index: number, thread: Thread, weight: number}} Member */
/** @typedef {{section: string, label: string, members: Member[]}} Choice */

const MOST_CHOICES_OF_A_KIND = 1000;

/**
 * The threads with each key, the busiest group first.
 * @template Key
 * @param {Member[]} members
 * @param {(thread: Thread) => Key} keyOf
 */
function groupThreads(members, keyOf) {
  /** @type {Map<Key, {key: Key, members: Member[], weight: number}>} */
  const groups = new Map();
  for (const member of members) {
    const key = keyOf(member.thread), group = groups.get(key) ?? {key, members : [], weight : 0};
    groups.set(key, group);
    group.members.push(member);
    group.weight += member.weight;
  }
  return [...groups.values() ].sort((a, b) => b.weight - a.weight).slice(0, MOST_CHOICES_OF_A_KIND);
}

class ThreadChoices {
  /** @param {Forest} forest */
  constructor({sides, frames}) {
    this.sides = sides;
    const column = columnFor(sides);
    const members = sides.flatMap(({rows, threads}, side) => {
      const weights = new Float64Array(threads.length), values = rows[column];
      for (let row = 0; row < rows.length; row++)
        weights[rows.threads[row]] += values[row];
      return threads.map((thread, index) => ({side, index, thread, weight : weights[index]}))
          .filter(({weight}) => weight);
    });
    /** @type {Choice[]} */
    this.all = [ {section : '', label : 'All threads', members} ];
    this.addGroups('Units', ({unit}) => unit);
    this.addGroups('Containers',
                   ({container}) => container.replace(/^([\da-f]{12})[\da-f]{52}$/, '$1'));
    this.addGroups('Cgroups', ({cgroup}) => cgroup);
    const section = this.all.length > 1 ? 'Threads' : '';
    const names = groupThreads(members, ({frame}) => frames.names[frame]);
    this.nameCount = names.length;
    for (const name of names) {
      this.all.push({section, label : name.key, members : name.members});
      const tids = groupThreads(name.members, ({tid}) => tid);
      if (tids.length > 1 && sides.length === 1)
        this.all.push(...tids.map(({key, members}) =>
                                      ({section, label : `\u2003${name.key} ${key}`, members})));
    }
  }

  /** @param {string} section @param {(thread: Thread) => string} nameOf */
  addGroups(section, nameOf) {
    const named = this.all[0].members.filter(({thread}) => nameOf(thread));
    for (const {key, members} of groupThreads(named, nameOf))
      this.all.push({section, label : key, members});
  }

  /**
   * For each side, a flag for each thread.
   * @param {number} choice
   */
  flags(choice) {
    const flags = this.sides.map(({threads}) => new Uint8Array(threads.length));
    for (const {side, index} of (this.all[choice] ?? this.all[0]).members)
      flags[side][index] = 1;
    return flags;
  }
}

class ThreadList {
  /** @param {HTMLSelectElement} select @param {ThreadChoices} choices */
  constructor(select, choices) {
    this.select = select;
    this.choices = choices;
    /** @type {HTMLOptGroupElement?} */
    let group = null;
    for (const {section, label} of choices.all) {
      if (section && section !== group?.label) {
        group = select.appendChild(document.createElement('optgroup'));
        group.label = section;
      }
      (group ?? select).append(new Option(label));
    }
    this.options = [...select.options ];
  }

  /**
   * The order stays as it is, so that choices do not move while a range does.
   * @param {Sampling} sampling
   */
  showShares({isComparison, sums: [ {byThread} ]}) {
    const weights = this.choices.all.map(
        ({members}) => members.reduce((sum, {index}) => sum + byThread[index], 0));
    for (let at = 1; !isComparison && at < weights.length; at++) {
      const text = `${this.choices.all[at].label} (${percentText(share(weights[at], weights[0]))})`;
      if (this.options[at].textContent !== text)
        this.options[at].textContent = text;
    }
  }
}
