// Beside the lanes: the places with the longest waits, or one wait with its stack and its waker's.
'use strict';

const MOST_WAIT_GROUPS = 100;

/** @param {Wait} wait */
function waitHeading({flags, lengthNs, group, wasIdle}) {
  const isCut =
      flags & (wasIdle && group.rank !== IDLE_RANK ? IS_UNFINISHED : BEGAN_EARLIER | IS_UNFINISHED);
  return `${isCut ? 'At least ' : ''}${timeText(lengthNs)} ${
      group.rank === IDLE_RANK ? 'idle, ' : ''}waiting for ${group.phrase}`;
}

/** @param {Waits} waits @param {Wait} wait */
function waitMoment(waits, {startNs, durationNs, lengthNs}) {
  const fromNs = lengthNs === durationNs ? startNs : startNs + durationNs;
  return new Clock(waits.side.profile.start_unix_ns).text(fromNs / 1e6, 1);
}

/** @param {Waits} waits @param {Wait} wait */
function wakerText(waits, {wakerThread, cause}) {
  return wakerThread === NONE ? WAKER_PHRASES[cause] ?? '' : waits.threadText(wakerThread);
}

/**
 * The innermost that is the program's own.
 * @param {Waits} waits
 * @param {number} stack
 */
function ownFunction(waits, stack) {
  return shortName(waits.framesOf(stack).find(({isOwn}) => isOwn)?.name ?? '');
}

/** @param {Waits} waits @param {Wait} wait */
function waitTooltip(waits, wait) {
  const rows = [
    [ 'At', waitMoment(waits, wait), '' ],
    [ 'In', ownFunction(waits, wait.stack), '' ],
    [ 'Woken by', wakerText(waits, wait), ownFunction(waits, wait.wakerStack) ],
  ];
  return [ element('div', 'name', waitHeading(wait)), tableOf(rows.filter(row => row[1])) ];
}

class WaitDetails {
  /**
   * @param {Waits} waits @param {Explorer} explorer @param {(change: Partial<State>) => void}
   *     update
   */
  constructor(waits, explorer, update) {
    this.waits = waits;
    /** @type {Memo<void>} */
    this.shown = new Memo();
    /** @type {Memo<void>} */
    this.listed = new Memo();
    byId('wait-groups', HTMLElement).addEventListener('click', ({target}) => {
      const row = target instanceof Element && target.closest('[data-wait]');
      if (!(row instanceof HTMLElement))
        return;
      update({wait : Number(row.dataset.wait)});
      byId('wait-heading', HTMLElement).focus();
    });
    byId('wait-close', HTMLElement).addEventListener('click', () => update({wait : NONE}));
    byId('meanwhile', HTMLElement)
        .addEventListener('click',
                          () => update({showsWaker : !explorer.state.showsWaker, zooms : []}));
  }

  /** @param {Explorer} explorer */
  show({wait, state, range, choices}) {
    byId('wait-list', HTMLElement).hidden = Boolean(wait);
    byId('wait', HTMLElement).hidden = !wait;
    byId('meanwhile', HTMLElement).setAttribute('aria-pressed', String(state.showsWaker));
    if (wait)
      this.shown.get([ wait ], () => this.showWait(wait));
    else
      this.listed.get([ state.range.join(), state.threads, state.hidesIdle ],
                      () => this.showList(range,
                                          state.threads ? choices.flags(state.threads)[0] : null,
                                          state.hidesIdle));
  }

  /** @param {SlotRange?} range @param {Uint8Array?} chosen @param {boolean} hidesIdle */
  showList(range, chosen, hidesIdle) {
    const {waits} = this, {slots, side : {profile}} = waits;
    const [fromNs, toNs] = range ? [ slots.startNs(range.first), slots.startNs(range.last + 1) ]
                                 : [ -Infinity, Infinity ];
    /** @type {Map<WaitGroup, {wait: Wait, count: number}>} the longest, which comes first */
    const found = new Map();
    for (const wait of waits.all)
      if (wait.startNs < toNs && wait.startNs + wait.durationNs + wait.runnableNs > fromNs &&
          (chosen?.[wait.thread] ?? true) && !(hidesIdle && wait.group.rank === IDLE_RANK)) {
        const entry = found.get(wait.group) ?? {wait, count : 0};
        found.set(wait.group, entry);
        entry.count++;
      }
    const entries = [...found.values() ].sort((a, b) => a.wait.group.rank - b.wait.group.rank ||
                                                        b.wait.lengthNs - a.wait.lengthNs);
    byId('wait-groups', HTMLTableElement)
        .tBodies[0]
        .replaceChildren(...entries.slice(0, MOST_WAIT_GROUPS).map(({wait, count}) => {
          const isIdle = wait.group.rank === IDLE_RANK;
          const row = element(
              'tr', isIdle ? 'idle' : '', element('td', '', timeText(wait.lengthNs)),
              element('td', '', countText(count)),
              element('td', '', (isIdle ? 'idle: ' : '') + wait.group.phrase),
              element('td', '',
                      element('button', 'name',
                              ownFunction(waits, wait.stack) || waits.threadText(wait.thread))));
          row.dataset.wait = String(wait.index);
          return row;
        }));
    const missing = (profile.dropped_waits ?? 0) + (profile.thinned_waits ?? 0);
    byId('wait-note', HTMLElement).textContent = [
      !entries.length && `No wait here lasted ${durationText(profile.longer_than_ns ?? 0)}${
                             hidesIdle ? ', but for idle ones' : ''}.`,
      !profile.has_wakers && 'This capture has no wakers; seeing them needs BPF.',
      missing && `${countText(missing)} waits of the commonest kinds are not shown.`,
      profile.lost_waits && `${countText(profile.lost_waits)} waits were lost.`,
    ].filter(Boolean).join(' ');
  }

  /** @param {string} heading @param {number} stack */
  stackColumn(heading, stack) {
    const frames = this.waits.framesOf(stack), own = frames.find(({isOwn}) => isOwn);
    const items = frames.map(frame => {
      const item = element('li',
                           frame === own ? 'first'
                           : frame.isOwn ? ''
                                         : 'system',
                           shortName(frame.name));
      item.title = [ frame.name, frame.place ].filter(Boolean).join('\n');
      return item;
    });
    // The kernel's and the libraries' frames would push the program's out of sight.
    const folded = own ? Math.max(0, frames.indexOf(own) - 1)
                       : Math.max(0, frames.findIndex(({isKernel}) => !isKernel));
    const summary = element('summary', '', `${folded} inner frame${folded === 1 ? '' : 's'}`);
    const title = element('h3', '', heading);
    title.title = heading;
    return element('div', 'stack', title,
                   ...folded ? [ element('details', '', summary,
                                         element('ol', '', ...items.slice(0, folded))) ]
                             : [],
                   element('ol', '', ...items.slice(folded)));
  }

  /** @param {Wait} wait */
  showWait(wait) {
    const {waits} = this, origin = waits.all[wait.origin], waker = wakerText(waits, wait);
    const runnable = `then ${timeText(wait.runnableNs)} ${
        wait.flags & WAS_THROTTLED ? 'throttled' : 'runnable'}`;
    byId('wait-heading', HTMLElement).textContent = waitHeading(wait);
    byId('wait-facts', HTMLElement).textContent = [
      `At ${waitMoment(waits, wait)}`,
      wait.lengthNs === wait.durationNs ? wait.state
                                        : `after ${timeText(wait.durationNs)} ${wait.state}`,
      wait.runnableNs && wait.lengthNs === wait.durationNs && runnable,
      wait.flags & BEGAN_EARLIER && 'began before the capture',
      wait.flags & IS_UNFINISHED && 'still waiting at the end',
      wait.group.count > 1 &&
          `one of ${countText(wait.group.count)}, of ${timeText(wait.group.totalNs)} in all`,
    ].filter(Boolean).join(' · ');
    byId('wait-stacks', HTMLElement)
        .replaceChildren(
            this.stackColumn(waits.threadText(wait.thread), wait.stack),
            ...waker ? [ this.stackColumn(`Woken by ${waker}`, wait.wakerStack) ] : [],
            ...origin !== wait
                ? [ this.stackColumn(`Held by ${wakerText(waits, origin)}`, origin.wakerStack) ]
                : []);
    const button = byId('meanwhile', HTMLElement);
    button.hidden = !waits.laneOf[origin.wakerThread]?.rows.length;
    button.textContent = `What ${wakerText(waits, origin)} was doing`;
  }
}
