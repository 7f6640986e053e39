// The daemon's time. The browser's own clock may be hours out.

let ahead = 0;

/** Takes an answer's `Date` header. */
export function setClock(date) {
  if (Date.parse(date)) ahead = Date.parse(date) - Date.now();
}

export const now = () => Date.now() + ahead;
