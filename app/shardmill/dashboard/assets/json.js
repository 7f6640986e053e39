// JSON that keeps 64-bit integers, such as a seed, exact: as BigInt.

export const parse = (text) =>
  JSON.parse(text, (_key, value, context) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
      ? BigInt(context.source)
      : value,
  );

// What could drive a terminal, or reorder the text around it.
const UNSEEN = /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g;

export function stringify(value, margin = "") {
  if (typeof value === "bigint") return String(value);
  if (value === null || typeof value !== "object") {
    const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
    return JSON.stringify(value).replace(UNSEEN, escape);
  }
  const isList = Array.isArray(value);
  const inner = `${margin}  `;
  const lines = Object.entries(value).map(
    ([key, item]) => `${inner}${isList ? "" : `${stringify(key)}: `}${stringify(item, inner)}`,
  );
  const [open, close] = isList ? "[]" : "{}";
  return lines.length ? `${open}\n${lines.join(",\n")}\n${margin}${close}` : open + close;
}
