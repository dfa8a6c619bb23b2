// The thread filter: units, containers, cgroups, thread names and single threads, busiest first.
'use strict';

/** @param {Thread[]} threads */
function countOf(threads) {
  return threads.reduce((sum, thread) => sum + thread.count, 0);
}

/**
 * The threads with each key, the busiest group first.
 * @template Key
 * @param {Thread[]} threads
 * @param {(thread: Thread) => Key} keyOf
 */
function groupThreads(threads, keyOf) {
  /** @type {Map<Key, {key: Key, members: Thread[], count: number}>} */
  const groups = new Map();
  for (const thread of threads) {
    const key = keyOf(thread), group = groups.get(key) ?? {key, members : [], count : 0};
    groups.set(key, group);
    group.members.push(thread);
    group.count += thread.count;
  }
  return [...groups.values() ].sort((a, b) => b.count - a.count);
}

class ThreadFilter {
  /** @param {HTMLSelectElement} select @param {Side[]} sides */
  constructor(select, sides) {
    this.select = select;
    this.isComparison = sides.length > 1;
    this.threads = sides.flatMap(side => side.threads).filter(thread => thread.count);
    /** @type {{option: HTMLOptionElement, label: string, members: Thread[]}[]} */
    this.choices = [];
    select.replaceChildren();
    this.add(select, 'All threads', this.threads);
    this.addGroups('Units', thread => thread.unit);
    this.addGroups('Containers',
                   thread => thread.container.replace(/^([\da-f]{12})[\da-f]{52}$/, '$1'));
    this.addGroups('Cgroups', thread => thread.cgroup);
    this.nameCount = this.addNames(this.choices.length > 1 ? this.addSection('Threads') : select);
    this.showShares();
  }

  /** @param {HTMLElement} parent @param {string} label @param {Thread[]} members */
  add(parent, label, members) {
    this.choices.push({option : parent.appendChild(new Option(label)), label, members});
  }

  /** @param {string} heading */
  addSection(heading) {
    const section = this.select.appendChild(document.createElement('optgroup'));
    section.label = heading;
    return section;
  }

  /** @param {string} heading @param {(thread: Thread) => string} nameOf */
  addGroups(heading, nameOf) {
    const groups = groupThreads(this.threads.filter(nameOf), nameOf);
    if (!groups.length)
      return;
    const section = this.addSection(heading);
    for (const {key, members} of groups)
      this.add(section, key, members);
  }

  /** @param {HTMLElement} parent @returns {number} how many names there are */
  addNames(parent) {
    const names = groupThreads(this.threads, thread => thread.frame);
    for (const {key : {name}, members} of names) {
      this.add(parent, name, members);
      const tids = groupThreads(members, thread => thread.tid);
      if (tids.length > 1 && !this.isComparison)
        for (const tid of tids)
          this.add(parent, `\u2003${name} ${tid.key}`, tid.members);
    }
    return names.length;
  }

  /** The order stays as it is, so that choices do not move while a range does. */
  showShares() {
    if (this.isComparison)
      return;
    const total = countOf(this.threads);
    for (const {option, label, members} of this.choices.slice(1)) {
      const text = `${label} (${percentText(share(countOf(members), total))})`;
      if (option.textContent !== text)
        option.textContent = text;
    }
  }

  /** @returns {Set<Thread>} */
  get chosen() {
    return new Set(this.choices[this.select.selectedIndex].members);
  }
}
