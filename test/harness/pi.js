// Drives a real Pi process, in RPC mode or in print mode.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { PI } from "./sandbox.js";
import { heavy, START, until } from "./wait.js";

/** A Pi that lives for seconds gains nothing by optimising its code, which costs a quarter of its processor time. */
const SHORT_LIVED = [
  "--no-opt",
  "--no-sparkplug",
  "--no-wasm-tier-up",
  "--no-wasm-dynamic-tiering",
  "--min-semi-space-size=16",
];

export function launch(box, args, { command = PI, cwd = box.cwd ?? box.project, detached } = {}) {
  const flags = process.env.NODE_TEST_CONTEXT ? SHORT_LIVED : [];
  const [program, ...rest] = command === PI ? [process.execPath, ...flags, PI, ...args] : [command, ...args];
  const child = spawn(program, rest, { cwd, env: box.env, detached, windowsHide: true });
  const run = { child, pid: child.pid, stderr: "", exited: false };
  child.stderr.setEncoding("utf8").on("data", (text) => (run.stderr += text));
  child.stdout.setEncoding("utf8");
  child.stdin.on("error", () => {});
  run.exit = once(child, "close").then(([code]) => {
    run.exited = true;
    return code;
  });
  run.kill = (signal = "SIGKILL") => {
    child.kill(signal);
    return run.exit;
  };
  box.cleanups.push(() => run.kill("SIGTERM"));
  return run;
}

function onLines(stream, handle) {
  let rest = "";
  stream.on("data", (text) => {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    lines.forEach(handle);
  });
}

/** Starts Pi in RPC mode at once. `startPi` waits for a free core first. */
export async function startPiNow(box, ...args) {
  const pi = launch(box, ["--mode", "rpc", ...box.load, ...args]);
  const waiting = new Map();
  let ids = 0;
  Object.assign(pi, { notices: [], statuses: [], panels: [], status: undefined, onEvent: undefined });
  box.errors ??= [];
  // A Pi that has crashed is quiet too, and must not pass for one that has rightly stopped.
  pi.child.once("exit", (code) => {
    if (code !== 0 && !pi.child.killed) box.errors.push(`Pi crashed: ${pi.stderr}`);
  });
  onLines(pi.child.stdout, (line) => {
    const event = JSON.parse(line);
    if (event.type === "response") waiting.get(event.id)?.(event);
    if (event.type === "extension_error") box.errors.push(event.error);
    if (event.method === "notify") pi.notices.push(event.message);
    if (event.method === "notify" && event.message.startsWith("pi-loop: ")) box.errors.push(event.message);
    if (event.method === "setStatus" && event.statusKey === "pi-loop") {
      pi.status = event.statusText;
      pi.statuses.push(event.statusText);
    }
    if (event.method === "setWidget" && event.widgetKey === "pi-loop") {
      pi.panel = event.widgetLines;
      pi.panels.push(event.widgetLines);
    }
    pi.onEvent?.(event);
  });
  pi.send = (type, fields) => {
    const id = String(++ids);
    pi.child.stdin.write(`${JSON.stringify({ id, type, ...fields })}\n`);
    const gone = pi.exit.then((code) => ({ success: false, error: `Pi exited with ${code}: ${pi.stderr}` }));
    return Promise.race([new Promise((done) => waiting.set(id, done)), gone]);
  };
  pi.ask = async (type, fields) => {
    const response = await pi.send(type, fields);
    if (!response.success) throw new Error(response.error);
    return response.data;
  };
  pi.type = (message, streamingBehavior = "steer") => pi.ask("prompt", { message, streamingBehavior });
  /** Types a command, and returns what Pi was told to show in answer. */
  pi.command = async (message) => {
    const before = pi.notices.length;
    await pi.type(message);
    return pi.notices.slice(before).join("\n");
  };
  pi.esc = () => pi.ask("abort");
  pi.notice = (pattern, seconds) => until(() => pi.notices.find((text) => pattern.test(text)), seconds);
  /** Waits for the status line and, if one is given, for the round in the panel. */
  pi.shows = (pattern, round) =>
    until(
      () => pattern.test(pi.status ?? "") && (!round || pi.panel?.[0].startsWith(`Round ${round} `)),
    ).catch(() => {
      throw new Error(
        `The status never showed ${pattern}: ${pi.status}\n${pi.panel}\n${pi.notices.join("\n")}`,
      );
    });
  pi.idle = () => until(async () => !(await pi.ask("get_state")).isStreaming);
  pi.modelId = async () => (await pi.ask("get_state")).model.id;
  pi.quit = () => {
    pi.child.stdin.end();
    return pi.exit;
  };
  await pi.ask("get_state");
  return pi;
}

export function startPi(box, ...args) {
  return heavy(() => startPiNow(box, ...args));
}

/** Starts a command with no stdin, and resolves once it has printed something or ended. */
export function startCommand(box, args, options) {
  return heavy(async () => {
    const run = launch(box, args, options);
    run.stdout = "";
    run.child.stdout.on("data", (text) => (run.stdout += text));
    run.child.stdin.end(options?.input);
    await until(() => run.stderr || run.stdout || run.exited, START);
    return run;
  });
}

export function startPrint(box, ...args) {
  return startCommand(box, ["-p", ...box.load, ...args]);
}

export function print(box, ...args) {
  return pipe(box, undefined, ...args);
}

/** Runs print mode to its end, with `input` on its stdin. */
export async function pipe(box, input, ...args) {
  const run = await startCommand(box, ["-p", ...box.load, ...args], { input });
  await until(() => run.exited, 90);
  return { code: await run.exit, stdout: run.stdout, stderr: run.stderr };
}

/** RPC mode has no /reload or /tree; this extension reaches the same code through Pi's API. */
export const CONTROLS = {
  "controls.js": `export default function (pi) {
    pi.registerCommand("do-reload", { handler: (_args, ctx) => ctx.reload() });
    pi.registerCommand("do-tree", { handler: (id, ctx) => ctx.navigateTree(id) });
  }`,
};

/** Takes the input "swallowed", which ends a wait and starts no run: the watchdog's case. */
export const SWALLOW = {
  "swallow.js": `export default (pi) =>
    pi.on("input", ({ text }) => (text === "swallowed" ? { action: "handled" } : undefined));`,
};

/** Shows each call for attention as a notice. */
export const LISTENER = {
  "listener.js": `export default (pi) => pi.on("session_start", (_event, ctx) =>
    pi.events.on("pi-loop:attention", ({ reason, text }) => ctx.ui.notify("attention " + reason + ": " + text)));`,
};
export const attention = (pi) => pi.notices.flatMap((text) => /^attention (\w+)/.exec(text)?.[1] ?? []);

/** The watchdog's period, in seconds. */
export const WATCHDOG = 15;
