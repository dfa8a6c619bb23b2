// Numbers and frames in words. Names only ever become text nodes.
'use strict';

/** @param {string} tag @param {string} className @param {(string|Node)[]} contents */
function element(tag, className, ...contents) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...contents);
  return made;
}

/**
 * Where a name does not fit, its namespaces or package path go first.
 * @param {string} name
 * @param {number} columns
 */
function labelText(name, columns) {
  for (let prefix; name.length > columns &&
                   (prefix = /^…?([\w.]+|\(anonymous namespace\))(::|\/)/.exec(name));)
    name = `…${name.slice(prefix[0].length)}`;
  return name.length > columns ? `${name.slice(0, columns - 1)}…` : name;
}

/** @param {number} part @param {number} whole */
function share(part, whole) {
  return whole ? part / whole : 0;
}

/** @param {number} fraction */
function percentText(fraction) {
  if (fraction > 0 && fraction < 0.00005)
    return '<0.01%';
  return `${(100 * fraction).toFixed(fraction > 0 && fraction < 0.01 ? 2 : 1)}%`;
}

/** @param {number} value @param {number} step @param {string[]} units */
function scaledText(value, step, units) {
  let unit = 0;
  for (; unit < units.length - 1 && value >= step; unit++)
    value /= step;
  return `${value.toFixed(!unit || value >= 100 ? 0 : value >= 10 ? 1 : 2)} ${units[unit]}`;
}

/** @param {number} timeNs */
function timeText(timeNs) {
  return scaledText(timeNs, 1000, [ 'ns', 'µs', 'ms', 's' ]);
}

/**
 * A stretch of the clock, such as "100 ms", "2.5 s" or "1 h 20 min".
 * @param {number} timeNs
 */
function durationText(timeNs) {
  const seconds = Math.round(timeNs / 1e9), minutes = Math.round(seconds / 60);
  if (seconds < 60)
    return timeText(timeNs).replace(/\.0+ |(\.\d)0 /, '$1 ');
  const [whole, unit, subunit] = seconds < 3600 ? [ seconds, 'min', 's' ] : [ minutes, 'h', 'min' ];
  return `${Math.floor(whole / 60)} ${unit}${whole % 60 ? ` ${whole % 60} ${subunit}` : ''}`;
}

/** @param {Profile} profile */
function clockName({time_name}) {
  return time_name === 'cpu' ? 'CPU' : time_name;
}

/** @param {Profile} profile @param {number} count */
function amountText(profile, count) {
  if (profile.count_unit === 'nanoseconds')
    return timeText(count);
  if (profile.count_unit === 'bytes')
    return scaledText(count, 1024, [ 'B', 'KiB', 'MiB', 'GiB' ]);
  const unit = profile.count_name !== 'samples' ? '' : count === 1 ? ' sample' : ' samples';
  return count.toLocaleString('en-US') + unit;
}

/** @param {Side} side */
function totalText({profile, total, timeNs}) {
  const amount = amountText(profile, total);
  if (profile.count_name !== 'samples')
    return `${amount} of ${profile.count_name}`;
  if (profile.time_name && timeNs)
    return `${amount}, ${timeText(timeNs)} of ${clockName(profile)} time`;
  return profile.event_name ? `${amount} of ${profile.event_name}` : amount;
}

/** @param {Side[]} sides @param {boolean} hasRange */
function summaryText(sides, hasRange) {
  if (sides.length > 1)
    return `${totalText(sides[1])} → ${totalText(sides[0])}`;
  const {duration_ns, start_unix_ns} = sides[0].profile;
  const parts = [ totalText(sides[0]) ];
  if (duration_ns)
    parts.push(`${hasRange ? 'selected from' : 'recorded for'} ${durationText(duration_ns)}`);
  if (start_unix_ns)
    parts.push(new Date(start_unix_ns / 1e6).toLocaleString());
  return parts.join(' · ');
}

/**
 * Rows of a label, a share and an amount.
 * @param {CallNode} node
 * @param {CallNode} root
 * @param {Side[]} sides
 * @param {boolean} inverted
 */
function figuresOf(node, root, sides, inverted) {
  const now = share(node.now, root.now), old = share(node.old, root.old);
  /** @type {(label: string, part: number, count: number) => string[]} */
  const row =
      (label, part, count) => [label, percentText(part), amountText(sides[0].profile, count)];
  if (sides.length > 1) {
    const points = `${now < old ? '−' : '+'}${(100 * Math.abs(now - old)).toFixed(2)}`;
    return [
      row('Old', old, node.old), row('New', now, node.now), [ 'Change', `${points} points`, '' ]
    ];
  }
  if (inverted && node.parent)
    return [ row(node.depth === 1 ? 'Self' : 'On this path', now, node.now) ];
  return [ row('Total', now, node.now), row('Self', share(node.selfNow, root.now), node.selfNow) ];
}

/** @param {string[][]} rows */
function tableOf(rows) {
  return element(
      'table', '',
      ...rows.map(row => element('tr', '', ...row.map(cell => element('td', '', cell)))));
}

/** @param {CallNode} node @param {string[][]} figures */
function tooltipOf({frame, inlined}, figures) {
  /** @type {Partial<Record<Kind, string>>} */
  const notes = {
    kernel : 'kernel',
    jit : 'JIT',
    thread : 'thread',
    state : 'not running',
    truncated : 'these stacks did not reach their thread’s root',
  };
  const origin = [ inlined && 'inlined', notes[frame.kind], frame.module, frame.file ];
  return [
    element('div', 'name', frame.name),
    element('div', 'origin', origin.filter(Boolean).join(' · ')),
    tableOf(figures),
  ];
}
