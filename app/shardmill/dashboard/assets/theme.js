// Not a module: it must run before the first paint, or the other theme would flash.
try {
  document.documentElement.dataset.theme = localStorage.getItem("shardmill.theme") ?? "";
} catch {
  // Storage is blocked, so the system's theme applies.
}
