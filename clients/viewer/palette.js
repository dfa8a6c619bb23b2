// The colours of frames, in the light and the dark theme.
'use strict';

/**
 * A frame's name picks a blend of its paint's two colours, which tells neighbours apart.
 * @typedef {{light: number[], dark: number[], legend?: string}} Paint
 */

/** @type {Record<Kind|'inlined', Paint>} */
const KIND_PAINTS = {
  native : {light : [ 0xf79a6b, 0xfbd277 ], dark : [ 0xdd8355, 0xdfb45c ], legend : 'native'},
  inlined : {light : [ 0x84d3dc, 0xa5dcf5 ], dark : [ 0x5fb4be, 0x7fbbd9 ], legend : 'inlined'},
  jit : {light : [ 0x86d19b, 0xb7e08a ], dark : [ 0x66b57e, 0x98c26c ], legend : 'JIT'},
  runtime : {light : [ 0xf2a0cb, 0xf8c0d8 ], dark : [ 0xd983b3, 0xe2a0c0 ], legend : 'script'},
  kernel : {light : [ 0xa9b4f7, 0xc9b2f5 ], dark : [ 0x8d99e6, 0xb098e2 ], legend : 'kernel'},
  state : {light : [ 0x64748b ], dark : [ 0x55647a ], legend : 'not running'},
  truncated : {light : [ 0xc2304a ], dark : [ 0xb92f48 ], legend : 'truncated'},
  thread : {light : [ 0xd5dae2 ], dark : [ 0x3d4452 ]},
  root : {light : [ 0xd5dae2 ], dark : [ 0x3d4452 ]},
};

/** @type {Paint[]} from gone, through unchanged, to new */
const CHANGE_PAINTS = [
  {light : [ 0x2563c4 ], dark : [ 0x1f6feb ], legend : 'gone'},
  {light : [ 0x74a9f0 ], dark : [ 0x2b5cab ]},
  {light : [ 0xa3c6f5 ], dark : [ 0x2f4d7e ], legend : 'less'},
  {light : [ 0xcddff8 ], dark : [ 0x334159 ]},
  {light : [ 0xe1e4e9 ], dark : [ 0x393e48 ], legend : 'same'},
  {light : [ 0xf9d6d0 ], dark : [ 0x563c3f ]},
  {light : [ 0xf7b0a5 ], dark : [ 0x7a3d3a ], legend : 'more'},
  {light : [ 0xf28575 ], dark : [ 0xa53e34 ]},
  {light : [ 0xc93a2c ], dark : [ 0xd63c2c ], legend : 'new'},
];

const THEMES = {
  light : {
    outline : '#1d2430',
    muted : '#e9ebef',
    narrow : '#f1f3f6',
    mutedLabel : '#6b7483',
    bar : '#f6ae6e',
    mutedBar : '#bcc3cf',
    markedBar : '#e0621f',
  },
  dark : {
    outline : '#ffffff',
    muted : '#272c36',
    narrow : '#1e222a',
    mutedLabel : '#98a2b3',
    bar : '#c98a52',
    mutedBar : '#525b6c',
    markedBar : '#ffa45e',
  },
};
/** @typedef {keyof THEMES} Theme */

/** @param {Kind} kind @param {boolean} inlined */
function kindPaint(kind, inlined) {
  return KIND_PAINTS[inlined && kind === 'native' ? 'inlined' : kind];
}

/** @param {Sampling} sampling @param {Pair} pair @param {boolean} ofShares */
function changePaint(sampling, pair, ofShares) {
  const {now, old} = ofShares ? sampling.shares(pair) : pair,
              ratio = Math.max(now / old, old / now);
  const steps = sampling.isNoise(pair, ofShares) ? Number(ratio === Infinity)
                : ratio === Infinity             ? 4
                : ratio >= 1.95                  ? 3
                : ratio >= 1.25                  ? 2
                                                 : Number(ratio >= 1.05);
  return CHANGE_PAINTS[4 + (now > old ? steps : -steps)];
}

/**
 * From 0 to 1.
 * @param {string} name
 */
function shadeOf(name) {
  let hash = 0;
  for (let i = Math.max(0, name.length - 40); i < name.length; i++)
    hash = Math.imul(hash + name.charCodeAt(i), 0x9e3779b1);
  return (hash >>> 24) / 255;
}

/** @type {Map<number[], string[]>} */
const BLENDS = new Map();

/** @param {Paint} paint @param {Theme} theme @param {number} shade */
function colourOf(paint, theme, shade) {
  const known = BLENDS.get(paint[theme]) ?? [], step = Math.round(shade * 255);
  if (!known.length)
    BLENDS.set(paint[theme], known);
  return known[step] ?? (known[step] = blend(paint[theme], step / 255));
}

/** @param {number[]} ends @param {number} shade */
function blend([ from, to = from ], shade) {
  /** @param {number} shift */
  const mix = shift =>
      Math.round((from >> shift & 255) * (1 - shade) + (to >> shift & 255) * shade);
  return `rgb(${mix(16)},${mix(8)},${mix(0)})`;
}

/**
 * A colour for text that can be read on the paint.
 * @param {Paint} paint
 * @param {Theme} theme
 */
function inkOf(paint, theme) {
  const green = paint[theme][0] >> 8 & 255;
  return green < 0x80 ? '#f4f6fa' : '#171c26';
}
