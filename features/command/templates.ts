// A skill or a prompt template as the goal.
import * as fs from "node:fs";
import { dirname } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import { joinTruthy } from "../../index.ts";
import { splitWords } from "../util/text.ts";

/** A goal that names a skill or a prompt template, as Pi would send it. Any other stays as it is. */
export function expanded(pi: Pi.ExtensionAPI, goal: string): string {
  const [, name, rest = ""] = /^\/(\S+)\s*([^]*)/.exec(goal) ?? [];
  const found =
    name && pi.getCommands().find((command) => command.name === name && command.source !== "extension");
  if (!found) return goal;
  const { path } = found.sourceInfo;
  const body = Pi.stripFrontmatter(fs.readFileSync(path, "utf8"));
  if (found.source === "prompt") return fillTemplate(body, rest);
  const opening = `<skill name="${found.name.replace("skill:", "")}" location="${path}">`;
  return joinTruthy(
    "\n\n",
    `${opening}\nReferences are relative to ${dirname(path)}.\n\n${body.trim()}\n</skill>`,
    rest,
  );
}

/** Fills in $1, $@, $ARGUMENTS, ${1:-default} and ${@:from:count}. Pi does not export its own way. */
export function fillTemplate(template: string, typed: string): string {
  const words = splitWords(typed);
  const pick = (name: string): string =>
    /\d/.test(name) ? (words[Number(name) - 1] ?? "") : words.join(" ");
  const slot = /\$(?:(\d+|@|ARGUMENTS)|\{(\d+|@|ARGUMENTS):-([^}]*)\}|\{@:(\d+)(?::(\d+))?\})/g;
  return template.replace(slot, (_slot, ...[plain, optional, fallback = "", from, count]: string[]) => {
    if (!from) return pick(plain ?? optional ?? "") || fallback;
    const rest = words.slice(Math.max(0, Number(from) - 1));
    return rest.slice(0, count ? Number(count) : undefined).join(" ");
  });
}
