// What a reader chooses and types.

import { h } from "./dom.js";

export function select(label, chosen, options, onchoose) {
  const option = ([value, text]) => h("option", { key: value, value, selected: value === chosen }, text);
  return h("select", { key: label, label, onchange: (event) => onchoose(event.target.value) }, options.map(option));
}

// The field's type is text, since a number field drops a comma in silence: "0,1" becomes 1.
export const DECIMAL = { type: "text", inputmode: "decimal", autocomplete: "off" };

// With a point or a comma. NaN for anything else, and for "1,000", which may mean either of two.
export function parseDecimal(typed) {
  const text = typed.trim().replace("−", "-");
  const isNumber = /^[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$/i.test(text) && !/^[-+]?[1-9]\d{0,2},\d{3}$/.test(text);
  return isNumber ? Number(text.replace(",", ".")) : NaN;
}
