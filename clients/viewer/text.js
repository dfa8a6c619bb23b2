// Numbers and frames in words. Names only ever become text nodes.
'use strict';

/** @template {HTMLElement} T @param {string} id @param {new() => T} type @returns {T} */
function byId(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type))
    throw new Error(`the page has no ${id}`);
  return found;
}

/** @param {string} tag @param {string} className @param {(string|Node)[]} contents */
function element(tag, className, ...contents) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...contents);
  return made;
}

const LONGEST_PLAIN_NAME = 100;

/**
 * Leaves out the arguments of templates and calls, which can bury the method.
 * @param {string} name
 */
function withoutArguments(name) {
  let brief = '', depth = 0;
  const parts =
      /operator(?:<=>|[<>]{1,2}=?|->\*?|\(\))|\(anonymous namespace\)|\(\*\w+\)| \([\w.-]+\.\w+\)$|->|\(\)|[<(>)]|[^<(>)o -]+|./g;
  for (const [part] of name.matchAll(parts)) {
    if (part === '<' || part === '(')
      brief += depth++ ? '' : `${part}…`;
    else if (depth && (part === '>' || part === ')'))
      brief += --depth ? '' : part;
    else if (!depth)
      brief += part;
  }
  return brief;
}

/** @param {string} name */
function shortName(name) {
  return labelText(name, LONGEST_PLAIN_NAME);
}

/**
 * Where a name does not fit, its arguments go first, then its result's type and its namespaces.
 * @param {string} name
 * @param {number} columns
 */
function labelText(name, columns) {
  if (name.length > columns && /.[<(]/.test(name))
    name = withoutArguments(name);
  const prefixes =
      /^…?(([\w.]+|\(anonymous namespace\))(<…>)?(::|\/)|[\w<…>]+[*&]* (?=[^ ]*(::|<…>)))/;
  for (let prefix; name.length > columns && (prefix = prefixes.exec(name));)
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

const COUNT_FORMAT = new Intl.NumberFormat('en-US', {maximumFractionDigits : 2});

/** @param {number} count */
function countText(count) {
  return COUNT_FORMAT.format(count);
}

/** @param {Profile} profile @param {number} count */
function amountText({count_name, count_unit}, count) {
  if (count_unit === 'nanoseconds')
    return timeText(count);
  if (count_unit === 'bytes')
    return scaledText(count, 1024, [ 'B', 'KiB', 'MiB', 'GiB' ]);
  const whole = count_unit === 'millionths' ? count / 1e6 : count;
  return countText(whole) + (count_name !== 'samples' ? '' : whole === 1 ? ' sample' : ' samples');
}

/** @param {string[][]} rows */
function tableOf(rows) {
  return element(
      'table', '',
      ...rows.map(row => element('tr', '', ...row.map(cell => element('td', '', cell)))));
}

/**
 * @param {Frames} frames
 * @param {CallNode} node
 * @param {string} place
 * @param {string[][]} figures
 */
function tooltipOf({names, kinds, modules}, {frame, inlined}, place, figures) {
  const name = names[frame];
  /** @type {Partial<Record<Kind, string>>} */
  const notes = {
    kernel : 'kernel',
    jit : 'JIT',
    thread : 'thread',
    state : 'not running',
    truncated : name === '[truncated]' ? 'these stacks did not reach their thread’s root'
                                       : 'stacks that were too many to keep whole',
  };
  const origin = [ inlined && 'inlined', notes[kinds[frame]], modules[frame], place ];
  return [
    element('div', 'name', shortName(name)),
    element('div', 'origin', origin.filter(Boolean).join(' · ')),
    tableOf(figures),
    element('div', 'full', shortName(name) === name ? '' : name),
  ];
}
