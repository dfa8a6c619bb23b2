// The box that follows the pointer, and stays inside the window.
'use strict';

class Tooltip {
  /** @param {HTMLElement} box */
  constructor(box) {
    this.box = box;
  }

  /** @param {number} x @param {number} y @param {Node[]} contents */
  show(x, y, contents) {
    const {box} = this;
    box.hidden = false;
    box.replaceChildren(...contents);
    const left = Math.min(x + 14, innerWidth - box.offsetWidth - 8);
    const fitsBelow = y + box.offsetHeight + 26 < innerHeight;
    const top = fitsBelow ? y + 18 : Math.max(0, y - box.offsetHeight - 12);
    box.style.transform = `translate(${left}px, ${top}px)`;
  }

  hide() {
    this.box.hidden = true;
  }
}
