// Stored images. They come as JSON, since an <img> cannot send the server's token.

import { api } from "./api.js";
import { h } from "./dom.js";
import { place } from "./place.js";

const IMAGE = /agl-image:[0-9a-f]{64}\.(?:png|jpeg|webp|gif)|data:image\/(?:png|jpeg|webp|gif);base64,[\w+/=]+/g;
const MOST_KEPT = 2000;
const loaded = new Map();

export const withoutImages = (text) => text.replace(IMAGE, "[image]");

async function load(reference) {
  if (loaded.size >= MOST_KEPT) loaded.clear();
  loaded.set(reference, {});
  try {
    loaded.set(reference, await api(`api/image?${new URLSearchParams({ run: place().query.run ?? "", reference })}`));
  } catch (error) {
    // The next refresh asks again, unless the store lacks it.
    if (error.status !== 404) return loaded.delete(reference);
    loaded.set(reference, { missing: true });
  }
  dispatchEvent(new Event("changed"));
}

function image(source) {
  if (source.startsWith("agl-image:") && !loaded.has(source)) load(source);
  const { url, missing } = loaded.get(source) ?? { url: source };
  if (!url) return h("span.dim", missing ? "[an image that the store lacks]" : "[image]");
  return h("img.picture", { src: url, alt: "An image of this rollout", tabindex: 0 });
}

// The text, with each image in its place. No address on another host is ever loaded.
export function withImages(text) {
  const sources = text.match(IMAGE) ?? [];
  return text.split(IMAGE).map((words, n) => [words, n < sources.length && image(sources[n])]);
}
