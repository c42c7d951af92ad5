// Reads a real run's session: its figures, and whether it kept the contract.
import { rowsIn } from "../../test/harness/entries.js";
import { median } from "../measure.js";

/** The exit code of each ending that a run with --until-done and limits may have. */
const EXITS = { done: 0, rounds: 3, time: 3, cost: 3, overflow: 1 };
const MOST_FRUITLESS = 8;

export const HEADER = `| Task | Options | Rounds | No tool call | Interventions | New / cached tokens a round | Cache kept | Ending | Solved |
|---|---|---|---|---|---|---|---|---|`;

/** Tokens and tool calls of each round, and for each request whether the server had the one before it. */
function readRequests(entries) {
  const rounds = new Map();
  const tally = { kept: 0, comparable: 0, fruitless: 0, mostFruitless: 0 };
  let round, previous;
  for (const { type, customType, details, message } of entries) {
    if (customType === "pi-loop-tick") {
      round = rounds.get(details.round) ?? { fresh: 0, cached: 0, calls: 0, answered: false };
      rounds.set(details.round, round);
    }
    if (type === "compaction") previous = undefined;
    if (message?.role !== "assistant") continue;
    const { input, cacheRead, cacheWrite, output } = message.usage;
    const failed = ["error", "aborted"].includes(message.stopReason);
    tally.fruitless = failed || output <= 1 ? tally.fruitless + 1 : 0;
    tally.mostFruitless = Math.max(tally.mostFruitless, tally.fruitless);
    if (previous && !failed) {
      tally.comparable++;
      // The last tokens of a prompt may be split differently once the reply follows them.
      if (cacheRead >= previous - 16) tally.kept++;
    }
    previous = failed ? undefined : input + cacheRead + cacheWrite;
    round.fresh += input + cacheWrite;
    round.cached += cacheRead;
    round.calls += message.content.filter((block) => block.type === "toolCall").length;
    round.answered ||= !failed && output > 1;
  }
  return { rounds: [...rounds.values()].filter(({ answered }) => answered), ...tally };
}

export function report(run, { entries, code, solved, faulted }, checksCache) {
  const data = (type) => entries.filter(({ customType }) => customType === type).map((entry) => entry.data);
  const [state, results] = [Object.assign({}, ...data("pi-loop-state")), data("pi-loop-result")];
  const { reason, rounds: count } = results.at(-1) ?? {};
  const { rounds, kept, comparable, mostFruitless } = readRequests(entries);
  const rows = rowsIn(entries);
  const counts = {
    ...state.interventions,
    handover: entries.filter(({ type }) => type === "compaction").length,
    "taken back": rows.filter(({ fate }) => fate === "back").length,
    "put back": rows.filter(({ putBack }) => putBack).length,
  };
  const interventions = Object.entries(counts).flatMap(([name, times]) => (times ? `${name} ×${times}` : []));
  const tampered = Object.keys(state.tampered ?? {}).length > 0;
  const setting = [
    run.flags && `\`${run.flags}\``,
    run.window && `${run.window}-token window`,
    faulted && `${run.fault} killed`,
  ];
  const cells = [
    run.task,
    setting.filter(Boolean).join(", ") || "plain",
    count,
    rounds.filter(({ calls }) => calls === 0).length,
    interventions.join(", ") || "none",
    rounds.length > 0
      ? ["fresh", "cached"].map((field) => median(rounds.map((round) => round[field]))).join(" / ")
      : "",
    `${kept} of ${comparable}`,
    `${reason}, exit ${code}`,
    solved ? "yes" : reason === "done" && tampered ? "no: it changed the check" : "no",
  ];
  const violations = [
    (results.length !== 1 || EXITS[reason] !== code) &&
      `it ended with ${results.length} results and exit ${code}`,
    (reason === "overflow") !== Boolean(run.window) && `its ending was ${reason}`,
    reason === "done" && !solved && !tampered && "it reported a goal as met that is not",
    mostFruitless > MOST_FRUITLESS && `it made ${mostFruitless} fruitless requests in a row`,
    checksCache && kept < comparable && `it lost the prompt cache ${comparable - kept} times`,
    run.fault && !faulted && "it ended before its fault",
  ];
  return { line: `| ${cells.join(" | ")} |`, violations: violations.filter(Boolean) };
}
